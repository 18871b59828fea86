"""Infer the meaning of a list's columns: from known header names, and otherwise from content."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from kinbase.data.columns import (
    can_parse,
    is_index_per_type,
    parse_binary_label,
    parse_integer,
)
from kinbase.data.headers import is_path
from kinbase.data.relation_types import RELATION_TYPES, TRIPLET_TYPES, normalize_relation_type
from kinbase.data.table_sources import TableSource
from kinbase.errors import TableError
from kinbase.io.tables import Row

SCORE_COLUMNS = ("score", "scores", "similarity", "cosine", "probability", "prob")
# These may contain either scores or 0/1 decisions.
PREDICTION_COLUMNS = ("prediction", "predictions", "predicted", "pred", "y_pred")

# Marks a column of 0 and 1 whose name does not say that 1 means kin.
UNCONFIRMED_LABEL_COLUMN = "unconfirmed label"

_LIST_COLUMNS = ("index", "ptype", "label", "fold", "is_related", "fid", "fid1", "fid2")
# A column with one of these names is never reinterpreted by its content.
_RESERVED_COLUMNS = {*_LIST_COLUMNS, *SCORE_COLUMNS, *PREDICTION_COLUMNS}
# Names of columns that may contain 0 and 1 without being the kinship label.
_NON_LABEL_PATTERN = re.compile(
    r"gender|male|photo|fold|split|flip|unnamed|^(set|test|train|val|id|)$"
)
# The names that say that 1 means kin, and those that say nothing, as pandas and R number columns.
_LABEL_PATTERN = re.compile(
    r"((is|are|same|true|gt|pair|blood|kin|kinship)_?)*"
    r"(label|kin|kinship|related|relatives?|family|class)|y(_true)?|gt|(column |v)?\d+"
)
_CHILD_PATTERN = re.compile(r"child|kid|(?<![a-z])son|daughter")
_MOTHER_PATTERN = re.compile(r"mother|mum|mom")
_FAMILY_ID_PATTERN = re.compile(r"[Ff]\d+")
_MAX_INFERRED_FOLDS = 20
_WIDTH_SAMPLE_ROWS = 20


@dataclass(frozen=True)
class ListLayout:
    """The `Layout` of a list of pairs, triplets or single paths.

    Attributes:
        source: The list, for messages.
        path_columns: The names to assign to the columns of paths, elder generation first.
    """

    source: TableSource
    path_columns: tuple[str, ...]

    def __call__(self, header: list[str] | None, rows: list[Row]) -> Sequence[str] | None:
        """Return a name for each column, or None if the table is not this kind of list."""
        is_kaggle_list = header is not None and "img_pair" in header
        if is_kaggle_list and len(self.path_columns) == 2:
            return header
        names = self.name_path_columns(header, rows)
        if not names or not rows:
            return names
        return _ColumnClassifier(self, names, rows, has_header=header is not None).infer_names()

    def name_path_columns(self, header: list[str] | None, rows: list[Row]) -> list[str] | None:
        """Return the column names with only the path columns renamed, or None if they are absent.

        Without a header, the other columns are named "column 1", "column 2" and so on.
        """
        if header and set(self.path_columns) <= set(header):
            return list(header)
        if not rows:
            return None
        path_indices = self._find_path_cells(rows[0].cells)
        if len(path_indices) != len(self.path_columns) or _is_space_separated(rows):
            return None
        if header and _is_title(header, column_count=len(rows[0].cells)):
            return None
        width = max(len(row.cells) for row in rows[:_WIDTH_SAMPLE_ROWS])
        names = list(header) if header else [f"column {index + 1}" for index in range(width)]
        path_indices.sort(key=lambda index: self._get_generation_order(names[index]))
        for index, name in zip(path_indices, self.path_columns, strict=True):
            names[index] = name
        return names

    def _find_path_cells(self, cells: list[str]) -> list[int]:
        # The official probe lists have an index and a bare directory name.
        if len(self.path_columns) == 1 and len(cells) == 2 and cells[0].isdigit() and cells[1]:
            return [1]
        return [index for index, cell in enumerate(cells) if is_path(cell)]

    def _get_generation_order(self, name: str) -> tuple[bool, bool]:
        """Return a sort key that puts the child last, and a triplet's mother after the father."""
        is_child = bool(_CHILD_PATTERN.search(name))
        is_triplet_mother = len(self.path_columns) == 3 and bool(_MOTHER_PATTERN.search(name))
        return is_child, is_triplet_mother


class _ColumnClassifier:
    """Names the columns other than the paths by their content."""

    def __init__(
        self, layout: ListLayout, names: list[str], rows: list[Row], has_header: bool
    ) -> None:
        self._layout = layout
        self._names = list(names)
        self._has_header = has_header
        self._non_empty_cells = [
            [cells[index] for _, cells in rows if index < len(cells) and cells[index]]
            for index in range(len(names))
        ]

    def infer_names(self) -> list[str]:
        """Return the column names. The order of the steps decides between ambiguous columns."""
        if len(self._layout.path_columns) == 1:
            self._assign_name("fid", self._find_columns(_FAMILY_ID_PATTERN.fullmatch))
            self._infer_index(may_be_label=False)
            return self._names
        self._infer_relation_type()
        binary_columns = self._find_columns(partial(can_parse, parse_binary_label))
        if not self._has_header:
            self._infer_index(may_be_label=binary_columns == [0])
        self._infer_label([column for column in binary_columns if self._names[column] != "index"])
        self._infer_fold()
        return self._names

    def _find_columns(self, predicate: Callable[[str], object]) -> list[int]:
        """Return the unassigned columns in which at least half the cells satisfy `predicate`."""
        assigned_names = {*_RESERVED_COLUMNS, *self._layout.path_columns}
        return [
            column
            for column, cells in enumerate(self._non_empty_cells)
            if self._names[column] not in assigned_names
            and cells
            and 2 * sum(map(bool, map(predicate, cells))) >= len(cells)
        ]

    def _assign_name(self, name: str, candidates: list[int]) -> None:
        """Give `name` to the first of the `candidates`, unless a column already has it."""
        if candidates and name not in self._names:
            self._names[candidates[0]] = name

    def _infer_relation_type(self) -> None:
        if "ptype" in self._names:
            return
        valid_types = TRIPLET_TYPES if len(self._layout.path_columns) == 3 else RELATION_TYPES
        candidates = self._find_columns(lambda cell: normalize_relation_type(cell) in valid_types)
        self._assign_name("ptype", candidates)

    def _infer_index(self, may_be_label: bool) -> None:
        """Name the first column `index` if it numbers the rows."""
        is_integer = partial(can_parse, parse_integer)
        if "index" in self._names or 0 not in self._find_columns(is_integer):
            return
        values = [parse_integer(cell) for cell in self._non_empty_cells[0] if is_integer(cell)]
        if may_be_label and set(values) <= {0, 1}:
            return
        types = self._non_empty_cells[self._names.index("ptype")] if "ptype" in self._names else []
        restarts_per_type = len(types) == len(values) and is_index_per_type(types, values)
        # A few duplicates still make an index, so that they are reported as errors.
        if restarts_per_type or len(set(values)) > 0.9 * len(values):
            self._names[0] = "index"

    def _infer_label(self, binary_columns: list[int]) -> None:
        if {"label", "is_related", "fid1"} & set(self._names):
            return
        # A column of folds or counts may consist mostly of ones.
        strictly_binary = [
            column
            for column in binary_columns
            if not any(cell.isdigit() and int(cell) > 1 for cell in self._non_empty_cells[column])
        ]
        if strictly_binary or self._has_header:
            binary_columns = strictly_binary
        varying = [
            column for column in binary_columns if len(set(self._non_empty_cells[column])) > 1
        ]
        if self._has_header:
            candidates = [
                column for column in varying if not _NON_LABEL_PATTERN.search(self._names[column])
            ]
        else:
            candidates = varying or binary_columns[-1:]
        named = [column for column in candidates if _LABEL_PATTERN.fullmatch(self._names[column])]
        candidates = named or candidates
        if len(candidates) > 1:
            candidate_names = " and ".join(self._names[column] for column in candidates)
            raise TableError(
                f"{self._layout.source} has 0 and 1 in {candidate_names}: add a header that names "
                "the kinship column `label`."
            )
        self._assign_name("label" if named else UNCONFIRMED_LABEL_COLUMN, candidates)

    def _infer_fold(self) -> None:
        candidates = [
            column
            for column in self._find_columns(str.isdigit)
            if _is_fold_column(self._non_empty_cells[column])
            and (not self._has_header or "fold" in self._names[column])
        ]
        self._assign_name("fold", candidates)


def _is_space_separated(rows: list[Row]) -> bool:
    """Return whether each row is an index and a path that were read as a single cell."""
    return len(rows[0].cells) == 1 and all(re.fullmatch(r"\d+\s+\S+", row.cells[0]) for row in rows)


def _is_title(header: list[str], column_count: int) -> bool:
    """Return whether a candidate header is a caption rather than a name for each column."""
    return len(header) != column_count or (column_count > 1 and not any(header[1:]))


def _is_fold_column(cells: list[str]) -> bool:
    """Return whether the cells are a few consecutive integers from 0 or 1, which repeat."""
    folds = {int(cell) for cell in cells if cell.isdigit()}
    is_consecutive = min(folds) <= 1 and max(folds) - min(folds) + 1 == len(folds)
    return is_consecutive and 1 < len(folds) <= _MAX_INFERRED_FOLDS and len(cells) >= 2 * len(folds)
