"""Find what the user edited, by comparing a saved table with the revision that it shows."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kinbase.albums.people_table import SavedRow, SavedTable
from kinbase.albums.row_matching import MatchedTable, RowMatch
from kinbase.albums.spreadsheet_cells import (
    is_altered_text,
    is_error_value,
    is_same_text,
    remove_legacy_escape,
    repair_mojibake,
    unescape_formula,
)
from kinbase.albums.state import (
    GENERATED_NAME_PATTERN,
    PERSON_COLUMN,
    StoredFace,
    normalize_person_name,
)
from kinbase.albums.store import Revision
from kinbase.errors import TableError, format_option, format_truncated_list

_MAX_DELETED_FRACTION = 0.5  # a table that lacks more of its rows was filtered or truncated
_MIN_MISSORTED_ROWS = 3  # two exchanged names are a plausible correction


class Edit(NamedTuple):
    """A cell whose `text` differs from revision `base`. A deleted row empties its person."""

    face_id: int
    column: str
    text: str
    base: Revision
    is_backup: bool = False


class TableEdits:
    """The edits in a saved table.

    Args:
        table: The saved table.
        matched_table: The faces that its rows show.
        force: Accept a `person` column that seems to be sorted apart from its rows.

    Attributes:
        note_columns: The table's note columns, spelled as they were handed out.
        edits: The edits by face ID and column.
        deleted_ids: The faces whose rows the user deleted.
        added_faces: The faces of the rows that the user added.
        warnings: A sentence on each kind of difference that is not applied.

    Raises:
        TableError: The edits are contradictory, or the `person` column was sorted alone.
    """

    def __init__(self, table: SavedTable, matched_table: MatchedTable, force: bool) -> None:
        self._table = table
        self._matches = matched_table.matches
        self._altered_cells: list[str] = []
        self._names_by_altered_cell: dict[str, set[str]] = {}
        base_columns = matched_table.base.state.note_columns
        self._headers_by_column = {PERSON_COLUMN: PERSON_COLUMN} | {
            self._recover_header(header, base_columns): header for header in table.note_columns
        }
        self.note_columns = [*self._headers_by_column][1:]
        self.edits: dict[tuple[int, str], Edit] = {}
        self.deleted_ids: set[int] = set()
        self.warnings: list[str] = []

        for match in self._matches:
            for column in dict.fromkeys([*self._headers_by_column, *match.base.state.note_columns]):
                self._compare_cell(match, column)
        self._recover_copied_names()
        if not force:
            self._check_person_column_order()
        self._find_deleted_rows(matched_table.base)
        self.added_faces = [self._fill_cells(row, face) for row, face in matched_table.added_rows]
        self._warn(self._altered_cells, "a spreadsheet seems to have changed {}; kept the original")
        ignored_lines = [row.line for row in matched_table.ignored_rows]
        self._warn(ignored_lines, "skipped line {}, which names no photo")

    def _warn(self, items: Sequence[object], template: str) -> None:
        if items:
            message = template.format(format_truncated_list([*dict.fromkeys(items)]))
            self.warnings.append(f"{self._table.path}: {message}.")

    def _recover_header(self, header: str, base_columns: Sequence[str]) -> str:
        for column in () if header in base_columns else base_columns:
            if column not in self._table.note_columns and (
                is_same_text(header, column)
                or is_altered_text(header, column, self._table.is_unicode)
            ):
                return column
        return unescape_formula(header)

    def _get_cell(self, row: SavedRow, column: str) -> str:
        """Return a cell, or "" if its column was deleted."""
        header = self._headers_by_column.get(column)
        return "" if header is None else row.cells[header]

    def _parse_cell(self, row: SavedRow, column: str) -> str:
        cell = self._get_cell(row, column)
        text = repair_mojibake(unescape_formula(cell if row.row_id else remove_legacy_escape(cell)))
        if column == PERSON_COLUMN:
            return normalize_person_name(text)
        return text

    def _fill_cells(self, row: SavedRow, face: StoredFace) -> StoredFace:
        for column in self._headers_by_column:
            face = face.replace_cell(column, self._parse_cell(row, column))
        return face

    def _compare_cell(self, match: RowMatch, column: str) -> None:
        row = match.row
        cell = self._get_cell(row, column)
        base_text = match.base_face.get_cell(column)
        text = base_text if is_same_text(cell, base_text) else self._parse_cell(row, column)
        can_be_altered = base_text or (column == PERSON_COLUMN and is_error_value(cell))
        if (
            text != base_text
            and can_be_altered
            and is_altered_text(cell, base_text, self._table.is_unicode)
        ):
            self._altered_cells.append(f"{base_text!r} to {cell!r}")
            if column == PERSON_COLUMN:
                self._names_by_altered_cell.setdefault(text, set()).add(base_text)
            text = base_text
        if text == base_text and not match.is_backup:
            return
        edit = Edit(match.face_id, column, text, match.base, match.is_backup)
        other_text = self.edits.setdefault((match.face_id, column), edit).text
        if other_text != text:
            raise TableError(
                f"{self._table.path}, line {row.line}: `{column}` is {text[:80]!r}, but "
                f"{other_text[:80]!r} in an earlier row of the same face: delete one of the rows."
            )

    def _recover_copied_names(self) -> None:
        """Give a face the name `007` if the user copied that from a cell that showed `7`."""
        for key, edit in self.edits.items():
            names = self._names_by_altered_cell.get(edit.text, set())
            if edit.column == PERSON_COLUMN and len(names) == 1 and not is_error_value(edit.text):
                self.edits[key] = edit._replace(text=min(names))

    def _check_person_column_order(self) -> None:
        base_names = [match.base_face.person for match in self._matches]
        names = [self._parse_cell(match.row, PERSON_COLUMN) for match in self._matches]
        changed_count = sum(map(str.__ne__, names, base_names))
        if changed_count < _MIN_MISSORTED_ROWS or Counter(names) != Counter(base_names):
            return
        sort_keys = [unicodedata.normalize("NFD", name.casefold()) for name in names if name]
        is_sorted = sorted(sort_keys) in (sort_keys, sort_keys[::-1])
        # Exchanging two people's names leaves every person's faces together.
        is_name_exchange = len(set(zip(names, base_names, strict=True))) == len(set(names)) <= 2
        if is_sorted and not is_name_exchange:
            raise TableError(
                f"{self._table.path}: the column `person` seems to be sorted without the others: "
                f"undo the sort, or pass {format_option('force', True)} if the names are right."
            )

    def _find_deleted_rows(self, default_base: Revision) -> None:
        """Unassign the faces of deleted rows, unless the rows were more likely filtered out."""
        bases = (match.base for match in self._matches)
        base = min(bases, key=lambda revision: revision.number, default=default_base)
        faces = base.state.faces
        present_ids = {match.face_id for match in self._matches}
        missing_ids = sorted(faces.keys() - present_ids)
        if len(missing_ids) > _MAX_DELETED_FRACTION * len(faces):
            description = f"{len(missing_ids):,} of {len(faces):,} rows"
            self._warn_of_restored_rows([description])
            return
        present_names = {faces[face_id].person for face_id in present_ids & faces.keys()}
        restored_names = []
        for face_id in missing_ids:
            name = faces[face_id].person
            if name and name not in present_names and not GENERATED_NAME_PATTERN.fullmatch(name):
                restored_names.append(f"every row of {name}")
            else:
                self.deleted_ids.add(face_id)
                if name:
                    self.edits[face_id, PERSON_COLUMN] = Edit(face_id, PERSON_COLUMN, "", base)
        self._warn_of_restored_rows(restored_names)

    def _warn_of_restored_rows(self, descriptions: list[str]) -> None:
        template = "restored {}, which it lacked; to leave a face out, empty its `person` cell"
        self._warn(descriptions, template)
