"""Find a table's header, which may follow a title or have been sorted among the data rows."""

import functools
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from kinbase.data.rows import PackedRows
from kinbase.io.discovery import is_image
from kinbase.io.tables import Row

# Takes a candidate header (None to try the table without one) and the first data rows.
# Returns a name for each column, or None if it does not recognise the table.
Layout = Callable[[list[str] | None, list[Row]], Sequence[str] | None]

_MAX_TITLE_ROWS = 20
_LAYOUT_SAMPLE_ROWS = 5000
_PROFILE_SAMPLE_ROWS = 100
_CACHED_CELL_COUNT = 4096  # a data set's hundreds of relation matrices repeat the same cells
_MAX_INFERRED_HEADERS = 20  # candidates below the title rows that a layout may examine with data
_COLUMN_ALIASES = {
    "label": ("labels", "kin", "is_kin", "related", "truth", "ground_truth", "target"),
    "ptype": ("type", "pair_type", "child_gender"),
    "father": ("father_img", "f", "dad"),
    "mother": ("mother_img", "m", "mum", "mom"),
    "child": ("child_img", "c", "kid"),
    "fid": ("family",),
    "gender": ("sex",),
}
_NAME_BY_ALIAS = {alias: name for name, aliases in _COLUMN_ALIASES.items() for alias in aliases}
# What may follow a column's name without changing its meaning: `(1/0)`, `(1 = yes)`, `(px)`, `?`.
_LEGEND_PATTERN = re.compile(
    r"""
    \s*\??
    (
        \s*[(\[]\s*
        (
            (\w|yes|no|true|false)\s*/\s*(\w|yes|no|true|false)
            | ((1\s*=\s*(yes|kin|related)|0\s*=\s*(no|not|non.?kin|unrelated))[\s,;/]*)+
            | px | pixels
        )
        \s*[)\]]
        | [\s_]+(1/0|0/1)
    )?
    \s*\??$
    """,
    re.VERBOSE,
)
_NUMBER_PATTERN = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|true|false", re.IGNORECASE)


class HeaderMatch(NamedTuple):
    """The column names that a layout assigned, the header's own cells, and the data rows."""

    column_names: list[str]
    header_cells: list[str]
    data_rows: PackedRows


class _CellKind(IntEnum):
    """Among kinds that are equally frequent in a column, the highest value describes it."""

    EMPTY = auto()
    TEXT = auto()
    TEXT_WITH_DIGITS = auto()
    NUMBER = auto()
    PATH = auto()


def is_path(cell: str) -> bool:
    """Return whether a cell has a letter, and a file suffix or a directory separator."""
    has_path_syntax = re.search(r"\.[A-Za-z]{3,4}$|[/\\]\S", cell)
    return bool(has_path_syntax and re.search(r"[^\W\d]", cell))


@functools.lru_cache(_CACHED_CELL_COUNT)
def normalize_column_name(cell: str) -> str:
    """Convert a header cell to snake case without its legend, and an alias to the standard name."""
    name = re.sub(r"[\s-]+", "_", _LEGEND_PATTERN.sub("", cell.lower()))
    return _NAME_BY_ALIAS.get(name, name)


def match_layout(rows: PackedRows, layout: Layout) -> HeaderMatch | None:
    """Match `layout` to `rows` with a header on any row, or else without one.

    Only a title is dropped: the rows at the top that do not resemble the data.
    """
    profile = _ColumnProfile(rows)
    for header_index in _generate_header_candidates(rows, profile, layout):
        header_cells = rows[header_index].cells
        # Concatenated files repeat the header.
        row_indices = np.flatnonzero(~rows.match_cells(header_cells))
        preceding_rows = rows[row_indices[row_indices < header_index]]
        data_rows = rows[row_indices[profile.count_title_rows(preceding_rows) :]]
        header = [*map(normalize_column_name, header_cells)]
        if names := layout(header, list(data_rows[:_LAYOUT_SAMPLE_ROWS])):
            return HeaderMatch(list(names), header_cells, data_rows)
    return _match_without_header(rows, profile, layout)


class _ColumnProfile:
    """The kind of cell in each column, as the last rows show it, since they are not a title."""

    def __init__(self, rows: PackedRows) -> None:
        sample = rows[len(rows) // 2 :][-_PROFILE_SAMPLE_ROWS:]
        self._kinds = []
        for column_index in range(statistics.median_high(sample.widths.tolist())):
            counts = Counter(map(_classify_cell, sample.get_column(column_index)))
            self._kinds.append(max(counts, key=lambda kind: (counts[kind], kind)))
        self._filled_columns = self._list_columns(_CellKind.TEXT)
        self.typed_columns = self._list_columns(_CellKind.NUMBER)

    def count_title_rows(self, rows: PackedRows) -> int:
        """Return the number of leading rows that do not resemble the data."""
        leading_rows = rows[:_MAX_TITLE_ROWS]
        data_indices = (index for index, row in enumerate(leading_rows) if self._is_data(row))
        return next(data_indices, len(leading_rows))

    def contradicts(self, cells: list[str]) -> bool:
        """Return whether `cells` have another kind than the columns of numbers and paths."""
        if any(map(is_image, cells)):
            return False
        # Names such as `father/mother` resemble paths, but a name above numbers is never data.
        names = [*map(normalize_column_name, cells)]
        has_only_words = all(name and not re.search(r"\d", name) for name in names)
        if (
            has_only_words
            and _CellKind.NUMBER in self._kinds[: len(cells)]
            and _has_no_numbers(cells)
        ):
            return True
        return 2 * self._count_matches(cells, self.typed_columns) <= len(self.typed_columns)

    def _is_data(self, row: Row) -> bool:
        column_count = len(self._filled_columns)
        if sum(map(bool, row.cells)) < min(2, column_count):
            return False
        return 2 * self._count_matches(row.cells, self._filled_columns) >= column_count

    def _list_columns(self, lowest_kind: _CellKind) -> list[int]:
        return [index for index, kind in enumerate(self._kinds) if kind >= lowest_kind]

    def _count_matches(self, cells: list[str], column_indices: list[int]) -> int:
        return sum(
            index < len(cells) and _classify_cell(cells[index]) == self._kinds[index]
            for index in column_indices
        )


@functools.lru_cache(_CACHED_CELL_COUNT)
def _classify_cell(cell: str) -> _CellKind:
    if _NUMBER_PATTERN.fullmatch(cell):
        return _CellKind.NUMBER
    if is_path(cell):
        return _CellKind.PATH
    if re.search(r"\d", cell):
        return _CellKind.TEXT_WITH_DIGITS
    return _CellKind.TEXT if cell else _CellKind.EMPTY


def _generate_header_candidates(
    rows: PackedRows, profile: _ColumnProfile, layout: Layout
) -> Iterator[int]:
    """Yield the indices of the rows that may be the header, starting at the top."""

    def has_known_names(cells: list[str]) -> bool:
        return bool(layout([*map(normalize_column_name, cells)], []))

    title_row_count = profile.count_title_rows(rows)
    for index, (_, cells) in enumerate(rows[: title_row_count + 1]):
        if has_known_names(cells) or profile.contradicts(cells):
            yield index
    inferred_count = 0
    for index in _find_atypical_rows(rows, profile.typed_columns).tolist():
        cells = rows[index].cells
        if has_known_names(cells):
            yield index
        elif inferred_count < _MAX_INFERRED_HEADERS and _has_no_numbers(cells):
            inferred_count += 1
            if profile.contradicts(cells) and all(cells[1:]):
                yield index


def _find_atypical_rows(rows: PackedRows, typed_columns: list[int]) -> np.ndarray:
    """Return the rows with text in one of `typed_columns`, or all rows if there is none."""
    is_atypical = np.full(len(rows), not typed_columns)
    for column_index in typed_columns:
        column = rows.get_column(column_index)
        text_cells = {cell for cell in set(column) if cell and _is_text(cell)}
        is_atypical |= np.fromiter(map(text_cells.__contains__, column), bool)
    return np.flatnonzero(is_atypical)


def _is_text(cell: str) -> bool:
    return not (cell.isdigit() or is_image(cell)) and _classify_cell(cell) < _CellKind.NUMBER


def _has_no_numbers(cells: list[str]) -> bool:
    return not any(_classify_cell(cell) == _CellKind.NUMBER for cell in cells)


def _match_without_header(
    rows: PackedRows, profile: _ColumnProfile, layout: Layout
) -> HeaderMatch | None:
    title_row_count = profile.count_title_rows(rows)
    data_rows = rows[title_row_count:]
    if title_row_count and data_rows:
        # A row of names that the layout rejected says what the columns mean: it is not a title.
        names = [*filter(None, rows[title_row_count - 1].cells)]
        if len(names) >= max(2, data_rows.widths[0] - 1) and _has_no_numbers(names):
            return None
    # A malformed first row stays among the data rows, so that it is reported.
    for start in range(min(len(data_rows), _MAX_TITLE_ROWS)):
        if column_names := layout(None, list(data_rows[start : start + _LAYOUT_SAMPLE_ROWS])):
            return HeaderMatch(list(column_names), [], data_rows)
    return None
