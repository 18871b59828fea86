"""Masks that exclude trials which bias a result: faces from one photo, and spouses."""

import functools
from collections.abc import Callable
from itertools import chain
from pathlib import Path

import numpy as np

from kinbase.data.datasets import FaceRecord
from kinbase.data.face_table import FaceTable
from kinbase.data.relations import RelationCode, Relations, read_relations
from kinbase.data.trials.listings import open_listing
from kinbase.data.trials.lists import RetrievalList, TrialList
from kinbase.data.trials.resolving import resolve_paths


def compute_verification_subsets(trial_list: TrialList, root: Path | None) -> dict[str, np.ndarray]:
    """Compute the subsets of a list of pairs or triplets.

    Args:
        trial_list: The trials.
        root: The directory of faces, whose `mid.csv` files name spouses; None if there is none.

    Returns:
        For `without_same_photo` and `without_spouses`, a mask of the rows that it keeps. A subset
        is absent if the photos, or the relations, are unknown.
    """
    subsets = {}
    faces = trial_list.faces
    rows = trial_list.path_indices
    has_photo = np.array([face.photo is not None for face in faces.values()])
    if has_photo.any():
        row_photos = faces.compute_photo_labels()[rows]
        is_same_photo = (row_photos[:, :-1] == row_photos[:, -1:]).any(1) & has_photo[rows[:, -1]]
        subsets["without_same_photo"] = ~is_same_photo
    if root and rows.shape[1] == 2 and (mask := _find_spouses(faces, rows, root)) is not None:
        subsets["without_spouses"] = ~mask
    return subsets


def compute_retrieval_subsets(
    probes: RetrievalList, gallery: RetrievalList, relevance: np.ndarray, root: Path | None
) -> dict[str, np.ndarray]:
    """Compute the subsets of a gallery for each probe.

    Args:
        probes: The P probes.
        gallery: The G gallery items.
        relevance: Whether a probe and a gallery item are of one family. Shape (P, G).
        root: The directory of faces. With None, there are no subsets.

    Returns:
        As `compute_verification_subsets`, with masks of shape (P, G).
    """
    if root is None:
        return {}
    images_by_probe = resolve_paths(root, probes.paths, probes.source)
    are_spouses = _build_spouse_test(root)
    probe_images = chain.from_iterable(images_by_probe.values())
    faces = FaceTable([*probes.paths, *gallery.paths, *probe_images])
    other_photo_mask = np.ones_like(relevance)
    non_spouse_mask = np.ones_like(relevance)
    has_relations = False
    for probe_index, gallery_index in zip(*np.nonzero(relevance), strict=True):
        probe = probes.paths[probe_index]
        candidate = gallery.paths[gallery_index]
        is_same_photo = faces.is_from_same_photo((*images_by_probe[probe], candidate))
        is_spouse = are_spouses(faces[probe], faces[candidate])
        other_photo_mask[probe_index, gallery_index] = not is_same_photo
        non_spouse_mask[probe_index, gallery_index] = not is_spouse
        has_relations |= is_spouse is not None

    subsets = {}
    if any(faces[path].photo for path in gallery.paths):
        subsets["without_same_photo"] = other_photo_mask
    if has_relations:
        subsets["without_spouses"] = non_spouse_mask
    return subsets


def _find_spouses(faces: FaceTable, pairs: np.ndarray, root: Path) -> np.ndarray | None:
    """Return a mask of the `pairs` (N, 2) that show spouses, or None if that is unknown for all."""
    are_spouses = _build_spouse_test(root)
    records = [*faces.values()]
    # The test runs once for each pair of members, on the first face of each.
    first_face_by_member: dict[object, int] = {}
    first_faces = np.array(
        [
            first_face_by_member.setdefault((face.family, face.family_folder, face.member), index)
            for index, face in enumerate(records)
        ]
    )
    families = np.unique([face.family or "" for face in records], return_inverse=True)[1]
    rows = np.flatnonzero(families[pairs[:, 0]] == families[pairs[:, 1]])
    keys, key_indices = np.unique(first_faces[pairs[rows]] @ [len(records), 1], return_inverse=True)
    member_pairs = (divmod(key, len(records)) for key in keys.tolist())
    flags = [are_spouses(records[first], records[second]) for first, second in member_pairs]
    if all(flag is None for flag in flags):
        return None
    mask = np.zeros(len(pairs), bool)
    mask[rows] = np.array(flags, bool)[key_indices]
    return mask


def _build_spouse_test(root: Path) -> Callable[[FaceRecord, FaceRecord], bool | None]:
    """Build a function that returns whether two faces show spouses, or None if that is unknown."""
    nested_roots = [root / prefix for prefix in open_listing(root).find_nested_roots()]

    @functools.cache
    def find_relations(family_directory: str) -> Relations | None:
        for nested_root in nested_roots:
            if relations := read_relations(nested_root / family_directory):
                return relations
        return None

    def are_spouses(first: FaceRecord, second: FaceRecord) -> bool | None:
        if first.family != second.family:
            return None
        if not (first.family_folder and first.member and second.member):
            return None
        relations = find_relations(first.family_folder)
        if relations is None:
            return None
        return relations.codes.get((first.member, second.member)) == RelationCode.SPOUSE

    return are_spouses
