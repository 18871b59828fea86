"""Divide labelled lists into parts that share no family."""

import random
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from kinbase.data.face_table import FaceTable
from kinbase.data.trials.lists import TrialList, encode_entries

_PAIR_TYPES_BY_TRIPLET_TYPE = {"fmd": ("fd", "md"), "fms": ("fs", "ms")}
_MAX_DRAWS_PER_NEGATIVE = 50


def convert_to_pairs(trial_list: TrialList) -> TrialList:
    """Return a list of pairs unchanged, and for triplets the child's pair with each parent."""
    if len(trial_list.path_columns) == 2:
        return trial_list
    pairs = trial_list.take(np.arange(len(trial_list)).repeat(2))
    types = None
    if trial_list.types is not None:
        pair_types = [_PAIR_TYPES_BY_TRIPLET_TYPE.get(name, ("", "")) for name in trial_list.types]
        types = np.array(pair_types).ravel()
    entries: list[tuple[str, ...]] = [
        (parent, child) for *parents, child in trial_list.entries for parent in parents
    ]
    return replace(pairs, entries=entries, index=np.arange(len(entries)), types=types)


def label_families(trial_lists: Iterable[TrialList]) -> dict[str, int]:
    """Return each path's family label. Where paths name no family, kin rows connect them."""
    pair_lists = [convert_to_pairs(trial_list) for trial_list in trial_lists]
    entries = [entry for pairs in pair_lists for entry in pairs.entries]
    labels = np.concatenate([pairs.require_labels() for pairs in pair_lists])
    paths = sorted({path for entry in entries for path in entry})
    families, _ = FaceTable(paths).compute_identity_labels(encode_entries(entries, paths), labels)
    return dict(zip(paths, families.tolist(), strict=True))


def get_row_families(trial_list: TrialList, family_by_path: Mapping[str, int]) -> np.ndarray:
    """Return the family label of each face of each row, with shape (N, 2) or (N, 3)."""
    return np.array([[family_by_path[path] for path in entry] for entry in trial_list.entries])


def select_part(
    trial_list: TrialList, family_by_path: Mapping[str, int], families: Iterable[int]
) -> tuple[TrialList, int]:
    """Return the rows that start in `families`, and how many of them were changed to end there.

    Most negatives end in another part, and dropping them would unbalance the list. Instead, the
    last face is redrawn from the part's rows of the same type. A row is dropped if that fails.
    """
    row_families = get_row_families(trial_list, family_by_path)
    is_inside = np.isin(row_families, list(families))
    labels = trial_list.require_labels()
    types = [""] * len(trial_list) if trial_list.types is None else trial_list.types.tolist()
    last_faces_by_type = defaultdict(list)
    for row in np.flatnonzero(is_inside[:, -1]):
        last_faces_by_type[types[row]].append(trial_list.entries[row][-1])

    rng = random.Random(0)
    entries_by_row = {}
    for row in np.flatnonzero(is_inside[:, :-1].all(1)):
        entry = trial_list.entries[row]
        if is_inside[row, -1]:
            entries_by_row[row] = entry
        elif labels[row] == 0 and (last_faces := last_faces_by_type[types[row]]):
            for face in rng.choices(last_faces, k=_MAX_DRAWS_PER_NEGATIVE):
                if family_by_path[face] not in row_families[row, :-1]:
                    entries_by_row[row] = (*entry[:-1], face)
                    break
    rows = np.array(list(entries_by_row), int)
    part = replace(trial_list.take(rows), entries=list(entries_by_row.values()), folds=None)
    return part, int((~is_inside[rows, -1]).sum())
