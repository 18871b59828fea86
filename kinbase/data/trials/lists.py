"""Verification trial lists (pairs and triplets) and retrieval lists (probes and galleries)."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from kinbase.data.face_table import FaceTable
from kinbase.errors import InsufficientDataError, TableError
from kinbase.io.hashing import compute_list_fingerprint
from kinbase.io.tables import format_rows

Task = Literal["pairs", "triplets"]

PAIR_COLUMNS = ("p1", "p2")
TRIPLET_COLUMNS = ("father", "mother", "child")
_ROWS_PER_FINGERPRINT_CHUNK = 10_000


@dataclass(frozen=True)
class TrialList:
    """N pairs or triplets. In each trial, the last face is compared with those before it.

    Every array has shape (N,), and is None if the list lacks that column.

    Attributes:
        source: The list's path or description, for messages.
        entries: Each trial's paths, relative to the faces directory. A path names an image or a
            member's directory.
        index: The `index` column, which identifies a trial in submissions.
        labels: 1 for kin and 0 for non-kin.
        types: Relation types, such as "fd".
        folds: Cross-validation fold numbers.
        file_order: Each trial's row position in the source, if sorting by `index` changed it.
        columns: The text of the columns that the user asked for, under the user's spelling.
        label_column: The user's name for the column that `labels` came from. Without `labels`, it
            is a column of 0 and 1 whose name does not say that 1 means kin.
    """

    source: str
    entries: list[tuple[str, ...]]
    index: np.ndarray
    labels: np.ndarray | None = None
    types: np.ndarray | None = None
    folds: np.ndarray | None = None
    file_order: np.ndarray | None = None
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    label_column: str | None = None

    def __len__(self) -> int:
        return len(self.entries)

    @cached_property
    def faces(self) -> FaceTable:
        """The record of each path, in the order of `get_paths()`."""
        return FaceTable(self._paths)

    @property
    def path_indices(self) -> np.ndarray:
        """`entries` as indices into `get_paths()`, of shape (N, 2) or (N, 3)."""
        return self._encoded_entries[1]

    @property
    def _paths(self) -> list[str]:
        return self._encoded_entries[0]

    @cached_property
    def _encoded_entries(self) -> tuple[list[str], np.ndarray]:
        """Look each path up only once, since in a long list every lookup misses the CPU's cache."""
        first_position_by_path: dict[str, int] = {}
        flat_paths = itertools.chain.from_iterable(self.entries)
        first_positions = np.fromiter(
            map(first_position_by_path.setdefault, flat_paths, itertools.count()), np.intp
        )
        paths = sorted(first_position_by_path)
        index_by_position = np.empty_like(first_positions)
        index_by_position[[first_position_by_path[path] for path in paths]] = np.arange(len(paths))
        column_count = len(self.entries[0]) if self.entries else len(PAIR_COLUMNS)
        return paths, index_by_position[first_positions].reshape(-1, column_count)

    @property
    def path_columns(self) -> tuple[str, ...]:
        """The names of the columns that contain the paths."""
        return PAIR_COLUMNS if len(self.entries[0]) == 2 else TRIPLET_COLUMNS

    def get_paths(self) -> list[str]:
        """Return the distinct paths of all trials, sorted."""
        return self._paths.copy()

    def take(self, row_indices: np.ndarray) -> "TrialList":
        """Return the trials at the positions `row_indices`, without a `file_order`."""

        def take_optional(column: np.ndarray | None) -> np.ndarray | None:
            return None if column is None else column[row_indices]

        return TrialList(
            source=self.source,
            entries=[self.entries[row] for row in row_indices],
            index=self.index[row_indices],
            labels=take_optional(self.labels),
            types=take_optional(self.types),
            folds=take_optional(self.folds),
            columns={name: cells[row_indices] for name, cells in self.columns.items()},
            label_column=self.label_column,
        )

    def get_labels(self) -> np.ndarray | None:
        """Return the labels, or None for a list that has no column which could be them.

        Raises:
            TableError: A column of 0 and 1 may be the labels, their inverse, or something else.
        """
        if self.labels is None and self.label_column:
            raise TableError(
                f"{self.source} has 0 and 1 in `{self.label_column}`, which may not be kinship: "
                "rename it `label` if 1 means kin, or else add a `label` column."
            )
        return self.labels

    def require_labels(self) -> np.ndarray:
        """Return the labels.

        Raises:
            TableError: The list has no labels.
            InsufficientDataError: The labels are all of one class.
        """
        labels = self.get_labels()
        if labels is None:
            raise TableError(f"{self.source} has no labels: add a `label` column of 0 and 1.")
        if labels.all() or not labels.any():
            class_name = "kin" if labels.any() else "non-kin"
            raise InsufficientDataError(
                f"{self.source} contains only {class_name}: use a list with both classes, such as "
                "`kinbase pairs` writes."
            )
        return labels

    def compute_fingerprint(self) -> str:
        """Return a hash of the trials' paths that ignores row order and leading directories."""
        path_tails = np.fromiter((path.split("/")[-3:] for path in self._paths), object)
        tails, tail_indices = np.unique(path_tails, return_inverse=True)
        trials = tail_indices[self.path_indices]
        sorted_trials = trials[np.lexsort(trials.T[::-1])]
        chunks = np.array_split(sorted_trials, 1 + len(trials) // _ROWS_PER_FINGERPRINT_CHUNK)
        return compute_list_fingerprint(tails[chunk].tolist() for chunk in chunks)

    def to_csv(self, **extra_columns: np.ndarray) -> str:
        """Format the list as CSV with a header, appending `extra_columns` of shape (N,)."""
        columns: dict[str, Sequence[object]] = {"index": self.index.tolist()}
        for position, name in enumerate(self.path_columns):
            columns[name] = [entry[position] for entry in self.entries]
        optional_columns = {"ptype": self.types, "label": self.labels, "fold": self.folds}
        for name, values in (optional_columns | extra_columns).items():
            if values is not None:
                columns[name] = values.tolist()
        return format_rows(itertools.chain([list(columns)], zip(*columns.values(), strict=True)))


@dataclass(frozen=True)
class RetrievalList:
    """The probes or the gallery of a search, sorted by `index`.

    Attributes:
        source: The list's path or description, for messages.
        paths: Images or members' directories, relative to the faces directory.
        index: The `index` column, by which a ranking refers to gallery images.
        families: The family of each path, or None where it is unknown.
        file_order: Each item's row position in the source, or None if there is no source table.
        folds: Each item's fold in family classification, or None without folds.
    """

    source: str
    paths: list[str]
    index: np.ndarray
    families: list[str | None]
    file_order: np.ndarray | None = None
    folds: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def require_families(self) -> np.ndarray:
        """Return the families as a string array, or raise TableError if one is unknown."""
        if None in self.families:
            path = self.paths[self.families.index(None)]
            raise TableError(f"{self.source} gives no family for {path}: add a `fid` column.")
        return np.array(self.families)

    def to_csv(self) -> str:
        """Format the list as CSV with the header `index,path,fid`, and `fold` if it has folds."""
        columns = {"index": self.index.tolist(), "path": self.paths, "fid": self.families}
        if self.folds is not None:
            columns["fold"] = self.folds.tolist()
        return format_rows([[*columns], *zip(*columns.values(), strict=True)])


def encode_entries(entries: list[tuple[str, ...]], paths: list[str]) -> np.ndarray:
    """Replace each path in `entries` with its index in `paths`, giving shape (N, 2) or (N, 3)."""
    index_by_path = dict(zip(paths, itertools.count()))
    flat_paths = itertools.chain.from_iterable(entries)
    flat_indices = np.fromiter(map(index_by_path.__getitem__, flat_paths), np.intp)
    return flat_indices.reshape(len(entries), -1)
