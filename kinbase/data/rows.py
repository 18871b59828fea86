"""Store millions of table rows without a Python object for each row."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self, overload, override

import numpy as np

from kinbase.io.tables import Row, RowChunk, RowStream


@dataclass(frozen=True, eq=False, repr=False)
class PackedRows(Sequence[Row]):
    """N rows whose cells are in one flat array. Rows may differ in width.

    Attributes:
        cells: The strings of all rows, followed by one empty string that stands for absent cells.
        starts: The index in `cells` of each row's first cell. Shape (N,).
        widths: Each row's number of cells. Shape (N,).
        lines: Each row's one-based line number. Shape (N,).
    """

    cells: np.ndarray
    starts: np.ndarray
    widths: np.ndarray
    lines: np.ndarray

    @classmethod
    def from_rows(cls, rows: Iterable[Row]) -> Self:
        """Pack `rows`, which are iterated once."""
        if isinstance(rows, cls):
            return rows
        cells: list[str] = []
        widths = array("i")
        lines = array("i")
        chunks = (
            rows.chunks
            if isinstance(rows, RowStream)
            else (RowChunk(row.cells, [len(row.cells)], [row.line]) for row in rows)
        )
        for chunk in chunks:
            cells += chunk.cells
            widths.fromlist(chunk.widths)
            lines.fromlist(chunk.lines)
        cells.append("")
        starts = np.cumsum(widths) - widths
        return cls(
            np.fromiter(cells, object, len(cells)), starts, np.asarray(widths), np.asarray(lines)
        )

    @override
    def __len__(self) -> int:
        return len(self.lines)

    @overload
    def __getitem__(self, key: int) -> Row: ...

    @overload
    def __getitem__(self, key: slice | np.ndarray) -> "PackedRows": ...

    @override
    def __getitem__(self, key: int | slice | np.ndarray) -> "Row | PackedRows":
        if isinstance(key, slice | np.ndarray):
            return PackedRows(self.cells, self.starts[key], self.widths[key], self.lines[key])
        start = self.starts[key]
        return Row(int(self.lines[key]), self.cells[start : start + self.widths[key]].tolist())

    @override
    def __iter__(self) -> Iterator[Row]:
        for line, start, width in zip(self.lines, self.starts, self.widths, strict=True):
            yield Row(int(line), self.cells[start : start + width].tolist())

    def get_column(self, column_index: int) -> np.ndarray:
        """Return each row's cell at `column_index`, or "" for a row that is too short."""
        cell_indices = np.where(column_index < self.widths, self.starts + column_index, -1)
        return np.asarray(self.cells[cell_indices])

    def match_cells(self, cells: list[str]) -> np.ndarray:
        """Return a mask of the rows that start with `cells`."""
        longest_cell = max(cells, key=len)
        mask = self.get_column(cells.index(longest_cell)) == longest_cell
        mask[mask] = [row.cells[: len(cells)] == cells for row in self[mask]]
        return np.asarray(mask)
