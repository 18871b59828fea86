"""`people.csv`: a view of one revision, with one row for each face."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kinbase.albums.spreadsheet_cells import escape_formula, repair_mojibake
from kinbase.albums.state import PERSON_COLUMN, AlbumState, replace_undecodable_bytes
from kinbase.albums.store import TAG_LENGTH, Revision
from kinbase.errors import TableError
from kinbase.io.tables import Row, decode_text

ID_COLUMN = "kinbase_id"
BOX_COLUMNS = ("left", "top", "right", "bottom")
STANDARD_COLUMNS = ("path", "face", PERSON_COLUMN, *BOX_COLUMNS, "score", ID_COLUMN)
REPLACED_SUFFIX = " (replaced)"

_BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"
_DELIMITERS = ",;\t|"
_BACKUP_SUFFIX = "-backup"
_ROW_ID_PATTERN = re.compile(rf"f(\d+)-([\da-f]{{{TAG_LENGTH}}})({_BACKUP_SUFFIX})?")
# What Excel's plain "CSV" is on Windows in each region, and on macOS.
_CODE_PAGES = (
    *("cp1252", "mac_roman", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp874", "cp932", "gbk", "cp949", "cp950", "cp850"),
)
_CODE_PAGE_SAMPLE_SIZE = 50


class RowId(NamedTuple):
    """A row's face, the `tag` of the revision that it shows, and whether it is from a backup."""

    face_id: int
    tag: str
    is_backup: bool


class SavedRow(NamedTuple):
    """A row's line number, its cells by column, and its parsed `kinbase_id`."""

    line: int
    cells: dict[str, str]
    row_id: RowId | None


@dataclass(frozen=True)
class SavedTable:
    """`people.csv` as the user saved it.

    Attributes:
        path: The file, for messages.
        rows: All non-empty rows but the header, including titles and totals.
        note_columns: The columns that the user added, named as in `AlbumState`.
        is_unicode: Whether the file's encoding can hold any character.
    """

    path: Path
    rows: list[SavedRow]
    note_columns: list[str]
    is_unicode: bool


def get_displayed_paths(state: AlbumState) -> dict[int, str]:
    """Return each face's `path` cell, which is marked if another photo now has that path."""
    current_hashes = {
        face.path: face.content_hash for face in state.faces.values() if not face.is_stale
    }
    displayed_paths = {}
    for face_id, face in state.faces.items():
        is_replaced = face.content_hash not in (
            "",
            current_hashes.get(face.path, face.content_hash),
        )
        suffix = REPLACED_SUFFIX if is_replaced else ""
        displayed_paths[face_id] = replace_undecodable_bytes(face.path) + suffix
    return displayed_paths


def sort_face_ids(state: AlbumState) -> list[int]:
    """Return the face IDs in the order of the table: by photo, with stale faces last."""
    sort_keys = {
        face_id: (face.is_stale, face.path, face.face_number)
        for face_id, face in state.faces.items()
    }
    return sorted(sort_keys, key=sort_keys.__getitem__)


def format_people_table(revision: Revision, is_backup: bool = False) -> bytes:
    """Return the table of `revision`. Merging a backup applies every cell, edited or not."""
    state = revision.state
    paths = get_displayed_paths(state)
    id_suffix = _BACKUP_SUFFIX if is_backup else ""
    headers = [column.rstrip("\0") for column in state.note_columns]
    rows: list[Sequence[object]] = [(*STANDARD_COLUMNS, *headers)]
    for face_id in sort_face_ids(state):
        face = state.faces[face_id]
        path = paths[face_id]
        rows.append(
            (
                path if escape_formula(path) == path else f"./{path}",  # still a valid path
                face.face_number,
                face.person,
                *(face.box or [""] * len(BOX_COLUMNS)),
                "" if face.score is None else f"{face.score:.4f}",
                f"f{face_id}-{revision.tag}{id_suffix}",
                *map(face.get_cell, state.note_columns),
            )
        )
    return format_spreadsheet(rows)


def format_spreadsheet(rows: Iterable[Sequence[object]]) -> bytes:
    """Return CSV with escaped formulas, and the BOM without which Excel does not assume UTF-8."""
    lines = (",".join(_quote_cell(escape_formula(str(cell))) for cell in row) for row in rows)
    return (_BOM + "".join(f"{line}\n" for line in lines)).encode()


def parse_people_table(path: Path, content: bytes, state: AlbumState) -> SavedTable:
    """Parse the table, in any dialect that a spreadsheet saves and with its header in any row.

    Args:
        path: The file, for messages.
        content: The file's bytes.
        state: The latest state, whose text identifies a legacy code page.

    Raises:
        TableError: The content is not CSV, or its header is missing or ambiguous.
    """
    code_page = _find_code_page(content, state)
    text = content.decode(code_page, "replace") if code_page else decode_text(content, path)
    header_cells, rows = _split_header(path, text.lstrip(_BOM))
    columns = _name_columns(path, header_cells, rows)
    saved_rows = [_build_saved_row(path, row, columns) for row in rows]
    note_columns = [column for column in columns if column not in STANDARD_COLUMNS]
    is_unicode = not content.isascii() and (_is_utf8(content) or b"\0" in content)
    return SavedTable(path, saved_rows, note_columns, is_unicode)


def _quote_cell(cell: str) -> str:
    """Quote at every delimiter, unlike `csv`: LibreOffice splits unquoted cells at all of them."""
    return '"{}"'.format(cell.replace('"', '""')) if re.search(r'[",;\t\r\n]', cell) else cell


def _is_utf8(content: bytes) -> bool:
    return content.decode(errors="ignore").encode() == content


def _find_code_page(content: bytes, state: AlbumState) -> str | None:
    """Return the legacy code page in which `content` has most of the state's non-ASCII text."""
    if _is_utf8(content) or b"\0" in content:
        return None
    texts = dict.fromkeys(
        text
        for face in state.faces.values()
        for text in (face.person, face.path, *face.notes.values())
        if not text.isascii()
    )
    sample = [*texts][:_CODE_PAGE_SAMPLE_SIZE]
    decoded_texts = {code_page: content.decode(code_page, "replace") for code_page in _CODE_PAGES}
    match_counts = {
        code_page: sum(text in decoded_text for text in sample)
        for code_page, decoded_text in decoded_texts.items()
    }
    code_page = max(match_counts, key=match_counts.__getitem__)
    return code_page if match_counts[code_page] else None


def _split_header(path: Path, text: str) -> tuple[list[str], list[Row]]:
    """Return the header's cells and all other rows, split at the delimiter that fits best."""
    candidates = []
    error_message = (
        f"{path} has no header with the columns `path`, `face` and `person`: restore them, or "
        "delete the file to discard its edits."
    )
    for delimiter in (delimiter for delimiter in _DELIMITERS if delimiter in text):
        # Only a table that pads its header pads its cells; otherwise a note may start with a space.
        is_padded = f"{delimiter} {PERSON_COLUMN}" in text.partition("\n")[0]
        lines = io.StringIO(text, newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded)
        try:
            rows = [Row(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
            if any(_is_header(row.cells[0].split(",")) for row in rows):
                rows = _split_first_column(rows)
        except csv.Error as error:
            error_message = f"{path}, line {reader.line_num}: not valid CSV ({error})."
            continue
        if headers := {row.line: row.cells for row in rows if _is_header(row.cells)}:
            data_rows = [row for row in rows if row.line not in headers]
            candidates.append((headers[min(headers)], data_rows))
    if not candidates:
        raise TableError(error_message)
    return max(candidates, key=lambda candidate: _count_standard_columns(candidate[0]))


def _count_standard_columns(header_cells: list[str]) -> int:
    return sum(_normalize_header(cell) in STANDARD_COLUMNS for cell in header_cells)


def _split_first_column(rows: list[Row]) -> list[Row]:
    """Split the whole lines that Excel puts in column A where the list separator is `;`."""
    return [Row(line, [*next(csv.reader([cells[0]])), *cells[1:]]) for line, cells in rows]


def _normalize_header(cell: str) -> str:
    # A BOM that was read as text stays in the first header, and sorting may move that.
    return re.sub(f"^({_BOM}|ï»¿|Ôªø)+", "", cell).strip(' "\xa0').lower().replace(" ", "_")


def _is_header(cells: list[str]) -> bool:
    names = set(map(_normalize_header, cells))
    return PERSON_COLUMN in names and (ID_COLUMN in names or {"path", "face"} <= names)


def _name_columns(path: Path, header_cells: list[str], rows: list[Row]) -> list[str]:
    """Return a unique name for each column, including those beyond the header."""
    column_count = max((len(row.cells) for row in rows), default=0)
    columns: list[str] = []
    for cell in header_cells + [""] * (column_count - len(header_cells)):
        column = _normalize_header(cell)
        if column not in STANDARD_COLUMNS:
            column = repair_mojibake(cell)
        elif column in columns:
            raise TableError(f"{path} has two `{column}` columns: rename or remove one.")
        while column in columns:
            column += "\0"
        columns.append(column)
    return columns


def _parse_row_id(cell: str) -> RowId | None:
    match = _ROW_ID_PATTERN.fullmatch(cell.strip().lower())
    return RowId(int(match[1]), match[2], bool(match[3])) if match else None


def _build_saved_row(path: Path, row: Row, columns: list[str]) -> SavedRow:
    cells = dict.fromkeys(columns, "") | dict(zip(columns, row.cells, strict=False))
    row_id = _parse_row_id(cells.get(ID_COLUMN, ""))
    if ID_COLUMN in cells and not row_id and any(map(_parse_row_id, row.cells)):
        raise TableError(
            f"{path}, line {row.line}: the cells are not under their headers: move them back, and "
            "quote any name that contains a comma."
        )
    # An unclosed quote makes one cell of all following rows.
    if any("\n" in cell.strip() and _ROW_ID_PATTERN.search(cell) for cell in row.cells):
        raise TableError(f"{path}, line {row.line} or above: a quotation mark is not closed.")
    return SavedRow(row.line, cells, row_id)
