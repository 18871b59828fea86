"""Three-way merge of a saved table's edits into the latest revision."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from kinbase.albums.people_table import SavedTable
from kinbase.albums.row_matching import MatchedTable, match_rows
from kinbase.albums.state import PERSON_COLUMN, AlbumState, StoredFace
from kinbase.albums.store import AlbumStore, CellKey, Revision
from kinbase.albums.table_edits import Edit, TableEdits
from kinbase.errors import format_truncated_list


class MergeResult(NamedTuple):
    """The merged `state`, the edits that it newly includes, and sentences on what it does not."""

    state: AlbumState
    merged_cells: dict[CellKey, str]
    warnings: list[str]


def merge_table(table: SavedTable, store: AlbumStore, latest: Revision, force: bool) -> MergeResult:
    """Apply the cells that the user changed, and only those, to the latest state.

    Args:
        table: The saved table, which may show any earlier revision.
        store: The store that handed it out.
        latest: The latest revision. If it is not in `store`, it is the only one.
        force: See `TableEdits`.
    """
    if revision_numbers := store.read_tags():
        matched_table = match_rows(
            table,
            revision_numbers,
            lambda number: latest if number == latest.number else store.read_revision(number),
        )
    else:  # any IDs are from a store that was deleted
        table = replace(table, rows=[row._replace(row_id=None) for row in table.rows])
        matched_table = match_rows(table, {latest.tag: latest.number}, lambda number: latest)
    table_edits = TableEdits(table, matched_table, force)
    earlier_merges = store.read_merged_cells()
    # An edit that is saved a second time must not undo what happened since its first merge.
    new_edits = [
        edit
        for edit in table_edits.edits.values()
        if edit.is_backup or earlier_merges.get(_get_cell_key(edit)) != edit.text
    ]

    latest_faces = latest.state.faces
    faces = dict(latest_faces)
    current_names = _find_current_names(matched_table.base, latest_faces, table_edits.edits)
    conflicts = []
    for edit in new_edits:
        base_face = edit.base.state.faces[edit.face_id]
        if edit.face_id not in faces and not edit.text:
            continue
        face = faces.get(edit.face_id) or replace(base_face, is_stale=True)  # it was pruned
        text = edit.text
        if edit.column == PERSON_COLUMN:
            text = current_names.get(text, text)
        current_text = face.get_cell(edit.column)
        if current_text not in ("", text, base_face.get_cell(edit.column)) and not edit.is_backup:
            conflicts.append(f"{text or current_text!r} over {current_text if text else ''!r}")
            text = text or current_text
        faces[edit.face_id] = face.replace_cell(edit.column, text)
    if not any(edit.is_backup for edit in new_edits):
        fixed_ids = store.read_user_assigned_ids() | {edit.face_id for edit in new_edits}
        _extend_renames(faces, latest_faces, matched_table.base, fixed_ids)
    for face_id in table_edits.deleted_ids & faces.keys():
        if faces[face_id].is_stale and not faces[face_id].person:
            del faces[face_id]
    faces.update(enumerate(table_edits.added_faces, latest.state.next_face_id))

    warnings = table_edits.warnings
    if conflicts:
        warnings.append(
            f"{table.path} is an older copy, and changes cells that were edited since: chose "
            f"{format_truncated_list([*dict.fromkeys(conflicts)])}."
        )
    if kept_texts := _find_unreverted_texts(matched_table, table_edits, earlier_merges, faces):
        warnings.append(
            f"{table.path} is an older copy without {format_truncated_list(kept_texts)}, which "
            "stay: reopen the file to change them."
        )
    state = AlbumState(
        faces,
        _merge_note_columns(table_edits.note_columns, matched_table.base, latest, faces.values()),
        latest.state.next_face_id + len(table_edits.added_faces),
    )
    merged_cells = {_get_cell_key(edit): edit.text for edit in new_edits if not edit.is_backup}
    return MergeResult(state, merged_cells, warnings)


def _get_cell_key(edit: Edit) -> CellKey:
    return CellKey(edit.base.number, edit.face_id, edit.column)


def _find_renames(name_pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the new name of each person whose faces all got the same one, from (old, new)."""
    new_names = defaultdict(set)
    for old_name, new_name in name_pairs:
        if old_name and new_name:
            new_names[old_name].add(new_name)
    return {old_name: min(names) for old_name, names in new_names.items() if len(names) == 1}


def _find_current_names(
    base: Revision, latest_faces: Mapping[int, StoredFace], edits: Mapping[tuple[int, str], Edit]
) -> dict[str, str]:
    """Return the current name of each person whom the table shows under a former name."""
    renames = _find_renames(
        (face.person, latest_faces[face_id].person)
        for face_id, face in base.state.faces.items()
        if face_id in latest_faces and (face_id, PERSON_COLUMN) not in edits
    )
    names_in_use = {face.person for face in latest_faces.values()}
    return {name: renames[name] for name in renames.keys() - names_in_use}


def _extend_renames(
    faces: dict[int, StoredFace],
    latest_faces: Mapping[int, StoredFace],
    base: Revision,
    fixed_ids: set[int],
) -> None:
    """Rename in `faces` those that joined a renamed person after `base`, except `fixed_ids`."""
    renames = _find_renames(
        (latest_faces[face_id].person, faces[face_id].person)
        for face_id in base.state.faces.keys() & latest_faces.keys()
    )
    for face_id in latest_faces.keys() - base.state.faces.keys() - fixed_ids:
        face = faces[face_id]
        faces[face_id] = replace(face, person=renames.get(face.person, face.person))


def _find_unreverted_texts(
    matched_table: MatchedTable,
    table_edits: TableEdits,
    earlier_merges: Mapping[CellKey, str],
    faces: Mapping[int, StoredFace],
) -> list[str]:
    """Return the earlier edits that the table lacks: it is another copy, or they were undone."""
    texts = (
        repr(text)
        for (revision, face_id, column), text in earlier_merges.items()
        if revision == matched_table.base.number
        and (face_id, column) not in table_edits.edits
        and face_id in faces
        and faces[face_id].get_cell(column) == text
    )
    return [*dict.fromkeys(texts)]


def _merge_note_columns(
    saved_columns: list[str], base: Revision, latest: Revision, faces: Iterable[StoredFace]
) -> tuple[str, ...]:
    """Return the columns that have a note, or that have a header and neither side deleted."""
    latest_columns = latest.state.note_columns
    deleted_columns = set(base.state.note_columns) - (set(saved_columns) & set(latest_columns))
    used_columns = dict.fromkeys(column for face in faces for column in face.notes)
    return tuple(
        column
        for column in dict.fromkeys([*saved_columns, *latest_columns, *used_columns])
        if column in used_columns or (column.strip("\0") and column not in deleted_columns)
    )
