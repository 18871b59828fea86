"""Parse and format delimited text, with detection of the encoding and the delimiter."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import charset_normalizer

from kinbase.constants import MAX_ROWS
from kinbase.errors import FileAccessError, LimitExceededError, TableError

MAX_TABLE_BYTES = 1 << 30
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_DELIMITERS = "\t;,|"
_DELIMITER_SAMPLE_LENGTH = 4096  # characters
_BLOCK_BYTES = 1 << 20
_CELLS_PER_CHUNK = 4096
_MAX_INTERNED_CELLS = 1 << 18
_FORMULA_PREFIXES = ("=", "+", "-", "@")


class Row(NamedTuple):
    """A table row, with its one-based line number for error messages."""

    line: int
    cells: list[str]


class RowChunk(NamedTuple):
    """Consecutive rows: all their cells in one list, and each row's width and line number."""

    cells: list[str]
    widths: list[int]
    lines: list[int]


@dataclass(frozen=True)
class RowStream:
    """A table's rows, to iterate once. Its `chunks` are faster to consume than single rows."""

    chunks: Iterator[RowChunk]

    def __iter__(self) -> Iterator[Row]:
        for cells, widths, lines in self.chunks:
            start = 0
            for line, width in zip(lines, widths, strict=True):
                yield Row(line, cells[start : start + width])
                start += width


def read_rows(path: Path) -> list[Row]:
    """Return all rows of a small table."""
    return list(iterate_rows(path))


def iterate_rows(path: Path) -> RowStream:
    """Return `parse_rows` of the file at `path`."""
    if not path.is_file():
        raise FileAccessError(f"{path} is not a file: check the path.")
    with path.open("rb") as file:
        return parse_rows(file, path.stat().st_size, path)


def parse_rows(file: IO[bytes], size: int, path: Path) -> RowStream:
    """Return a table's non-empty rows, with whitespace stripped from each cell.

    Args:
        file: A seekable binary stream, which may be closed before the iteration.
        size: The stream's length in bytes.
        path: The name to use in error messages.

    Raises:
        LimitExceededError: The table exceeds `MAX_TABLE_BYTES` or `MAX_ROWS`.
        TableError: The content is not text, not valid CSV, or empty.
    """
    _check_limits(file, size, path)
    text = decode_text(file.read(), path)
    return parse_text(text, _detect_delimiter(text[:_DELIMITER_SAMPLE_LENGTH]), str(path))


def parse_text(text: str, delimiter: str, name: str) -> RowStream:
    """Like `parse_rows`, for decoded text. `name` identifies the table in error messages."""
    # A StringIO would take four bytes for each character.
    content = io.BytesIO(text.encode(errors="surrogatepass"))
    lines = io.TextIOWrapper(content, "utf-8", "surrogatepass", newline="")
    return RowStream(_strip_chunks(_generate_chunks(lines, delimiter, name)))


def split_rows_at_spaces(rows: Iterable[Row]) -> Iterator[Row]:
    """Split each single-cell row at whitespace.

    Some RFIW lists are delimited by spaces. `parse_rows` never splits there, because in any other
    list a space is part of a file name.
    """
    interned_cells: dict[str, str] = {}
    for row in rows:
        if len(row.cells) == 1:
            cells = next(csv.reader([" ".join(row.cells[0].split())], delimiter=" "))
            yield Row(row.line, _strip_and_intern(cells, interned_cells))
        else:
            yield row


def format_rows(rows: Iterable[Sequence[object]]) -> str:
    """Return CSV text, with any cell that a spreadsheet would run as a formula escaped."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue()


def _check_limits(file: IO[bytes], size: int, path: Path) -> None:
    if size > MAX_TABLE_BYTES:
        raise LimitExceededError(
            f"{path} contains more than {MAX_TABLE_BYTES >> 20:,} MiB of text: split it."
        )
    if size > MAX_ROWS:  # a smaller file cannot have too many rows
        blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
        line_count = sum(block.count(b"\n") or block.count(b"\r") for block in blocks)
        if line_count > MAX_ROWS + 1:  # the header does not count
            raise LimitExceededError(f"{path} has more than {MAX_ROWS:,} rows: split it.")
    file.seek(0)


def decode_text(content: bytes, path: Path) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252. `path` is for the error message."""
    match = charset_normalizer.from_bytes(content, threshold=1, cp_isolation=_ENCODINGS).best()
    if match is None or "\0" in (text := str(match)):
        raise TableError(f"{path} is not a text file: save it as CSV in UTF-8.")
    return text


def _detect_delimiter(sample: str) -> str:
    candidates = [delimiter for delimiter in _DELIMITERS if delimiter in sample]
    if len(candidates) > 1:
        import clevercsv  # takes 0.17 s, so it is imported only for an ambiguous sample

        dialect = clevercsv.Detector().detect(sample, candidates)
        candidates = [dialect.delimiter] if dialect and dialect.delimiter else []
    return candidates[0] if candidates else ","


def _generate_chunks(lines: IO[str], delimiter: str, name: str) -> Iterator[RowChunk]:
    """Yield the rows that have a non-blank cell."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    chunk = RowChunk([], [], [])
    try:
        for cells in reader:
            if not "".join(cells).strip():
                continue
            if len(chunk.cells) >= _CELLS_PER_CHUNK:
                yield chunk
                chunk = RowChunk([], [], [])
            chunk.cells.extend(cells)
            chunk.widths.append(len(cells))
            chunk.lines.append(reader.line_num)
    except csv.Error as error:
        raise TableError(f"{name}, line {reader.line_num}: not valid CSV ({error}).") from None
    if not chunk.cells:
        raise TableError(f"{name} is empty.")
    yield chunk


def _strip_chunks(chunks: Iterable[RowChunk]) -> Iterator[RowChunk]:
    interned_cells: dict[str, str] = {}
    for chunk in chunks:
        yield chunk._replace(cells=_strip_and_intern(chunk.cells, interned_cells))


def _strip_and_intern(cells: list[str], interned_cells: dict[str, str]) -> list[str]:
    """Strip `cells` and reuse equal strings, so that a path in many rows is stored only once."""
    if len(interned_cells) > _MAX_INTERNED_CELLS:
        interned_cells.clear()
    stripped_cells = [*map(str.strip, cells)]
    return [*map(interned_cells.setdefault, stripped_cells, stripped_cells)]


def _escape_formula(cell: object) -> object:
    # Such cells are paths, and `./name` is the same path as `name`.
    return f"./{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell
