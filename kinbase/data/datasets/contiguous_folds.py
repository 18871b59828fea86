"""The protocol of a data set that is published without negatives: five contiguous folds."""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path

from kinbase.errors import DatasetError, InsufficientDataError
from kinbase.io.tables import Row

type Person = tuple[str, str | None]  # the names of the family and of the member

_FOLD_COUNT = 5


def select_one_copy(root: Path, images: Sequence[tuple[Person, str]]) -> dict[Person, str]:
    """Return each person's image, or raise `DatasetError` if `root` has two of one person."""
    path_by_person: dict[Person, str] = {}
    for person, path in images:
        if path_by_person.setdefault(person, path) != path:
            raise DatasetError(
                f"{root} has both {path_by_person[person]} and {path}: pass the directory of one "
                "copy of the data set."
            )
    return path_by_person


def build_protocol_rows(
    root: Path,
    path_columns: Sequence[str],
    people_by_type: Mapping[str, Sequence[Sequence[Person]]],
    path_by_person: Mapping[Person, str],
) -> list[Row]:
    """Return a header, each kin trial, and for each a negative with another child of its fold.

    The last fold takes the remainder. The negatives are the same on every call.

    Args:
        root: The data set's directory, for messages.
        path_columns: The name of each column of paths. The child is the last.
        people_by_type: For each relation type, its kin trials in order. "" stands for no type.
        path_by_person: Each person's image.
    """
    rng = random.Random(0)
    rows = [["fold", "label", *path_columns, "ptype"]]
    for relation_type, people in people_by_type.items():
        trials = [_look_up_images(root, trial, path_by_person) for trial in people]
        fold_size = len(trials) // _FOLD_COUNT
        if fold_size < 2:
            raise InsufficientDataError(
                f"{root} has {len(trials)} families for a relation, and {_FOLD_COUNT} folds need "
                f"{2 * _FOLD_COUNT}: pass the whole download."
            )
        for fold in range(1, _FOLD_COUNT + 1):
            stop = None if fold == _FOLD_COUNT else fold * fold_size
            fold_trials = trials[(fold - 1) * fold_size : stop]
            rows += [[str(fold), "1", *trial, relation_type] for trial in fold_trials]
            rng.shuffle(fold_trials)
            for index, trial in enumerate(fold_trials):
                other_child = fold_trials[index - 1][-1]
                rows.append([str(fold), "0", *trial[:-1], other_child, relation_type])
    stop = None if any(people_by_type) else -1
    return [Row(line, cells[:stop]) for line, cells in enumerate(rows)]


def _look_up_images(
    root: Path, people: Sequence[Person], path_by_person: Mapping[Person, str]
) -> list[str]:
    for family, member in people:
        if (family, member) not in path_by_person:
            raise DatasetError(
                f"{root} has no image of {member} in family {family}: download the data set again."
            )
    return [path_by_person[person] for person in people]
