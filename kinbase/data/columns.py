"""Identify a table's columns, by its header or by their content, and parse their cells."""

import math
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kinbase.data.headers import Layout, match_layout
from kinbase.data.rows import PackedRows
from kinbase.data.table_sources import TableSource
from kinbase.errors import TableError
from kinbase.io.tables import Row, split_rows_at_spaces

_BOOLEAN_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
# What `normalize_path` changes or rejects in a path that is enclosed in slashes.
_UNNORMALIZED_PATH_TEXTS = ("//", "/./", "/../", "\\", "\N{REPLACEMENT CHARACTER}")
_MISSING_NUMBER_WORDS = ("", "na", "n/a", "#n/a", "nan", "null")
_GROUPED_NUMBER_PATTERN = re.compile(r"-?[1-9]\d{0,2}[,.]\d{3}")
_MAX_INTEGER = 2**53  # a float represents every integer up to it


class UnknownLayoutError(TableError):
    """A table does not have the columns of the requested kind of list."""


@dataclass
class Table:
    """A table's data rows, without title and header.

    Attributes:
        source: Where the rows came from, for messages.
        column_names: The normalised name of each column.
        header_cells: The header as the user spelled it; empty for a table without one.
        rows: The data rows.
    """

    source: TableSource
    column_names: list[str]
    header_cells: list[str]
    rows: PackedRows = field(repr=False)

    def __contains__(self, name: str) -> bool:
        return name in self.column_names

    def get_header_cell(self, name: str) -> str:
        """Return the user's name for the column `name`, or such as "column 3" if it has none."""
        column_index = self.column_names.index(name)
        header_cell = self.header_cells[column_index] if self.header_cells else ""
        return header_cell or f"column {column_index + 1}"

    def parse_column[T](self, name: str, parse: Callable[[str], T], expected: str = "") -> list[T]:
        """Return the parsed cells of the column `name`.

        Args:
            name: The column's normalised name.
            parse: Converts a cell, or raises ValueError or KeyError. It is called once for each
                distinct cell, in order of first appearance.
            expected: Describes a valid cell in the error message, such as "an integer".

        Raises:
            TableError: Two columns have this name, or a cell is invalid.
        """
        column = self._get_column(name)
        value_by_cell: dict[str, Any] = dict.fromkeys(column)
        for cell in value_by_cell:
            try:
                value_by_cell[cell] = parse(cell)
            except (ValueError, KeyError):
                line = self.rows[column.index(cell)].line
                raise TableError(
                    f"{self.source}, line {line}: `{name}` is {cell[:80]!r}; it must be {expected}."
                ) from None
        return [*map(value_by_cell.__getitem__, column)]

    def parse_paths(self, name: str) -> list[str]:
        """Return the column `name` as normalised POSIX paths."""
        column = self._get_column(name)
        joined_paths = f"/{'/'.join(column)}/"  # one search is faster than a call for each cell
        if not any(text in joined_paths for text in _UNNORMALIZED_PATH_TEXTS):
            return column
        return self.parse_column(name, normalize_path, "a path, saved as UTF-8")

    def parse_categories(self, name: str) -> list[str]:
        """Return the column `name`, with one spelling for values that differ only in case."""
        first_spellings: dict[str, str] = {}

        def get_first_spelling(cell: str) -> str:
            text = unicodedata.normalize("NFC", cell)
            return first_spellings.setdefault(text.casefold(), text)

        return self.parse_column(name, get_first_spelling)

    def parse_integers(self, name: str) -> np.ndarray:
        """Return the column `name` as an integer array."""
        values = self._convert_plain_numbers(name)
        if (
            values is not None
            and (values == values.round().clip(-_MAX_INTEGER, _MAX_INTEGER)).all()
        ):
            return values.astype(int)
        return np.array(self.parse_column(name, parse_integer, "an integer"))

    def parse_floats(self, name: str) -> np.ndarray:
        """Return the column `name` as an array of finite numbers."""
        values = self._convert_plain_numbers(name)
        if values is not None and np.isfinite(values).all():
            return values
        return np.array(self.parse_column(name, parse_finite_float, "a number"))

    def parse_index(self) -> np.ndarray:
        """Return a unique integer for each row.

        It is the `index` column, or the row's position if that column is absent or restarts for
        each relation type.
        """
        if "index" not in self:
            return np.arange(len(self.rows))
        index = self.parse_integers("index")
        values, counts = np.unique(index, return_counts=True)
        if len(values) == len(index):
            return index
        if "ptype" in self and is_index_per_type(self.parse_column("ptype", str), index.tolist()):
            return np.arange(len(index))
        duplicate = values[counts > 1][0]
        line = self.rows.lines[index == duplicate][1]
        raise TableError(f"{self.source}, line {line}: index {duplicate} is used twice.")

    def _get_column(self, name: str) -> list[str]:
        if self.column_names.count(name) > 1:
            raise TableError(f"{self.source} has two `{name}` columns: remove one.")
        column: list[str] = self.rows.get_column(self.column_names.index(name)).tolist()
        return column

    def _convert_plain_numbers(self, name: str) -> np.ndarray | None:
        """Convert a column 10 times as fast as `parse_column`, if `float` accepts every cell."""
        column = self._get_column(name)
        try:
            return np.fromiter(map(float, column), float, len(column))
        except ValueError:
            return None


def normalize_path(cell: str) -> str:
    """Return a POSIX path without redundant parts. Raises ValueError if empty or undecodable."""
    if not cell or "\N{REPLACEMENT CHARACTER}" in cell:
        raise ValueError(cell)
    return posixpath.normpath(cell.replace("\\", "/"))


def parse_integer(cell: str) -> int:
    """Parse an integer, which a spreadsheet may have saved as `3.0`."""
    value = float(cell)
    if not value.is_integer() or abs(value) > _MAX_INTEGER:
        raise ValueError(cell)
    return int(value)


def parse_finite_float(cell: str) -> float:
    """Parse a finite number with a decimal point or comma, or a boolean word as 0 or 1."""
    text = _BOOLEAN_WORDS.get(cell.lower(), cell)
    value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    if not math.isfinite(value):
        raise ValueError(cell)
    return value


def parse_optional_float(cell: str) -> float | None:
    """Like `parse_finite_float`, but return None for an empty cell, or one such as NA."""
    return None if cell.lower() in _MISSING_NUMBER_WORDS else parse_finite_float(cell)


def check_no_digit_grouping(cells: Iterable[str], column: str) -> None:
    """Raise `TableError` if a number in `column` may have a thousands separator, as 1,200 may."""
    cells = [*cells]
    comma_cells = [cell for cell in cells if "," in cell]
    grouped_cells = [*filter(_GROUPED_NUMBER_PATTERN.fullmatch, cells)]
    has_decimal_comma = not set(comma_cells) <= set(grouped_cells)
    for cell in grouped_cells:
        if ("." if has_decimal_comma else ",") in cell:
            raise TableError(
                f"`{column}` has {cell!r}, which may be a fraction or thousands: save the column "
                "with decimal points, and without thousands separators."
            )


def parse_binary_label(cell: str) -> int:
    """Parse 0 or 1, in any spelling that `parse_finite_float` accepts."""
    value = parse_finite_float(cell)
    if value not in (0, 1):
        raise ValueError(cell)
    return int(value)


def can_parse(parse: Callable[[str], object], cell: str) -> bool:
    """Return whether `parse` accepts `cell`."""
    try:
        parse(cell)
    except (ValueError, KeyError):
        return False
    return True


def is_index_per_type(types: Sequence[str], index: Sequence[int]) -> bool:
    """Return whether `index` numbers the rows of each type consecutively, from the same start."""
    start = min(index)
    row_counts = Counter[str]()
    for relation_type, value in sorted(zip(types, index, strict=True)):
        if value != start + row_counts[relation_type]:
            return False
        row_counts[relation_type] += 1
    return max(row_counts.values()) > 1


def require_columns(*names: str) -> Layout:
    """Return a layout that accepts any header that contains all `names`."""
    return lambda header, rows: header if header and set(names) <= set(header) else None


def parse_table(
    source: TableSource, rows: Iterable[Row], layout: Layout, expected_header: str
) -> Table:
    """Find the header and the data among `rows`, and name the columns with `layout`.

    If the layout does not recognise the rows, they are tried again as space-separated.

    Args:
        source: Where the rows came from, for messages.
        rows: All rows, including any title and header.
        layout: Names the columns.
        expected_header: The header that the error message suggests.

    Raises:
        UnknownLayoutError: The layout recognises neither a header nor the content.
        TableError: There are no data rows, or a row has more cells than there are columns.
    """
    packed_rows = PackedRows.from_rows(rows)
    match = match_layout(packed_rows, layout)
    if match is None and (packed_rows.widths == 1).any():
        packed_rows = PackedRows.from_rows(split_rows_at_spaces(packed_rows))
        match = match_layout(packed_rows, layout)
    if match is None:
        raise UnknownLayoutError(
            f"{source} is in no known layout: give it the header {expected_header}."
        )
    table = Table(source, *match)
    _check_data_rows(table)
    return table


def _check_data_rows(table: Table) -> None:
    if not table.rows:
        raise TableError(f"{table.source} has a header and no rows.")
    column_count = len(table.column_names)
    for row in table.rows[table.rows.widths > column_count]:
        if any(row.cells[column_count:]):
            raise TableError(
                f"{table.source}, line {row.line}: the row has more than {column_count} cells."
            )
