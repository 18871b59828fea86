"""Find the face, and the revision of the table, that each saved row of `people.csv` shows."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from kinbase.albums.people_table import (
    BOX_COLUMNS,
    ID_COLUMN,
    REPLACED_SUFFIX,
    SavedRow,
    SavedTable,
    get_displayed_paths,
)
from kinbase.albums.spreadsheet_cells import is_altered_text, is_same_text, repair_mojibake
from kinbase.albums.state import (
    PERSON_COLUMN,
    Box,
    StoredFace,
    compute_iou,
    normalize_image_name,
)
from kinbase.albums.store import Revision
from kinbase.data.columns import parse_finite_float, parse_integer
from kinbase.errors import TableError
from kinbase.io.discovery import is_image

# High, because different portraits with one file name often have similar boxes.
_MIN_ROW_IOU = 0.9


class RowMatch(NamedTuple):
    """A row, the ID of its face, and the revision against which its edits are found."""

    row: SavedRow
    face_id: int
    base: Revision

    @property
    def base_face(self) -> StoredFace:
        """The face as it was handed out."""
        return self.base.state.faces[self.face_id]

    @property
    def is_backup(self) -> bool:
        """Whether the row is from a backup, all of whose cells are applied."""
        return bool(self.row.row_id and self.row.row_id.is_backup)


@dataclass
class MatchedTable:
    """The rows of a saved table, by what they show.

    Attributes:
        base: The revision that most rows show.
        matches: The rows of stored faces.
        added_rows: The rows that name a photo but no stored face, each with the face it describes.
        ignored_rows: The rows that name no photo, such as titles and totals.
    """

    base: Revision
    matches: list[RowMatch] = field(default_factory=list)
    added_rows: list[tuple[SavedRow, StoredFace]] = field(default_factory=list)
    ignored_rows: list[SavedRow] = field(default_factory=list)


def is_face_of_row(face: StoredFace, face_number: int, box: Box | None) -> bool:
    """Return whether a row describes `face`: by its box, or without one by its face number."""
    if box and face.box:
        return compute_iou(box, face.box) > _MIN_ROW_IOU
    return face_number == face.face_number


def match_rows(
    table: SavedTable, revision_numbers: Mapping[str, int], read_revision: Callable[[int], Revision]
) -> MatchedTable:
    """Match each row by its `kinbase_id`, or without one by its path and box.

    Args:
        table: The saved table.
        revision_numbers: The number of each revision by its tag.
        read_revision: Returns the revision with a number.

    Raises:
        TableError: A row is from another store, contradicts its ID, or fits several faces.
    """

    @cache
    def get_index(number: int) -> _FaceIndex:
        return _FaceIndex(table, read_revision(number))

    row_counts = Counter[int]()
    for row in table.rows:
        if row.row_id and row.row_id.tag not in revision_numbers:
            raise TableError(
                f"{table.path}, line {row.line}: the row was written for another output directory: "
                f"delete it, or delete the column `{ID_COLUMN}` to match rows by path and box."
            )
        if row.row_id:
            row_counts[revision_numbers[row.row_id.tag]] += 1
    newest_first = sorted(revision_numbers.values(), reverse=True)
    if row_counts:
        [(base_number, _)] = row_counts.most_common(1)
    else:
        base_number = min(
            newest_first,
            key=lambda number: _FaceIndex(table, read_revision(number)).count_differences(),
        )

    result = MatchedTable(get_index(base_number).revision)
    for row in table.rows:
        if row.row_id:
            match = get_index(revision_numbers[row.row_id.tag]).match_by_id(row, row.row_id.face_id)
            result.matches.append(match)
        elif not (described_face := _parse_face(table, row)):
            result.ignored_rows.append(row)
        elif path_match := (
            get_index(base_number).match_by_path(row, described_face)
            or get_index(newest_first[0]).match_by_path(row, described_face)
        ):
            result.matches.append(path_match)
        else:
            result.added_rows.append((row, described_face))
    return result


class _FaceIndex:
    """Looks up the rows of `table` among the faces of `revision`."""

    def __init__(self, table: SavedTable, revision: Revision) -> None:
        self.revision = revision
        self._table = table
        self._faces = revision.state.faces
        self._paths = {
            face_id: normalize_image_name(path)
            for face_id, path in get_displayed_paths(revision.state).items()
        }
        self._ids_by_path = defaultdict(list)
        self._ids_by_skeleton = defaultdict(list)
        for face_id, path in self._paths.items():
            self._ids_by_path[path].append(face_id)
            self._ids_by_skeleton[_get_ascii_skeleton(path)].append(face_id)

    def match_by_id(self, row: SavedRow, face_id: int) -> RowMatch:
        """Return the match of `face_id`, unless the row's other cells describe another face."""
        try:
            described_face = _parse_face(self._table, row)
        except TableError:  # the ID suffices
            described_face = None
        described_ids = self._find_ids(described_face) if described_face else []
        if face_id not in self._faces or (described_ids and face_id not in described_ids):
            raise TableError(
                f"{self._table.path}, line {row.line}: `{ID_COLUMN}` belongs to another row: undo "
                "the sort that left out some columns, or delete that column."
            )
        return RowMatch(row, face_id, self.revision)

    def match_by_path(self, row: SavedRow, described_face: StoredFace) -> RowMatch | None:
        """Return the match of the face that has the row's path and box, if there is one."""
        face_ids = self._find_ids(described_face)
        if len(face_ids) > 1:
            raise TableError(
                f"{self._table.path}, line {row.line}: `path` {described_face.path!r} fits several "
                "photos: correct it, and save the file as CSV in UTF-8."
            )
        return RowMatch(row, face_ids[0], self.revision) if face_ids else None

    def count_differences(self) -> int:
        """Return the number of rows and cells in which the table differs from the revision."""
        difference_count = 0
        missing_ids = set(self._faces)
        for row in self._table.rows:
            described_face = _parse_face(self._table, row)
            face_ids = self._find_ids(described_face) if described_face else []
            missing_ids.difference_update(face_ids)
            difference_count += sum(
                not face_ids
                or not is_same_text(row.cells[column], self._faces[face_ids[0]].get_cell(column))
                for column in (PERSON_COLUMN, *self._table.note_columns)
            )
        return difference_count + len(missing_ids)

    def _find_ids(self, described_face: StoredFace) -> list[int]:
        path = described_face.path
        face_ids = (
            self._ids_by_path.get(path)
            or self._ids_by_path.get(normalize_image_name(repair_mojibake(path)))
            or [
                face_id
                for face_id in self._ids_by_skeleton.get(_get_ascii_skeleton(path), [])
                if is_altered_text(path, self._paths[face_id], self._table.is_unicode)
            ]
        )
        return [
            face_id
            for face_id in face_ids
            if is_face_of_row(self._faces[face_id], described_face.face_number, described_face.box)
        ]


def _get_ascii_skeleton(path: str) -> str:
    """Return what remains of `path` in a code page that lacks its other characters."""
    return re.sub(r"[?\x80-\U0010ffff]+", "?", path)


def _parse_face(table: SavedTable, row: SavedRow) -> StoredFace | None:
    """Return the face that a row's path, number and box describe, or None if it names no photo."""
    path = normalize_image_name(row.cells.get("path", ""))
    if not is_image(path.removesuffix(REPLACED_SUFFIX)):
        return None

    def parse_cell(column: str, parse: Callable[[str], float]) -> int:
        cell = row.cells.get(column, "")
        try:
            return round(parse(cell))
        except ValueError:
            raise TableError(
                f"{table.path}, line {row.line}: `{column}` is {cell[:80]!r}; it must be a number."
            ) from None

    has_box = all(row.cells.get(column, "").strip() for column in BOX_COLUMNS)
    box = tuple(parse_cell(name, parse_finite_float) for name in BOX_COLUMNS) if has_box else None
    return StoredFace(path, "", parse_cell("face", parse_integer), box, is_stale=True)
