"""Keep `people.csv` and the store in step: merge the saved table, commit, and hand out the next."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kinbase.albums.changes import Change, list_changes, summarize_changes
from kinbase.albums.merging import MergeResult, merge_table
from kinbase.albums.migration import build_state_from_manifest
from kinbase.albums.people_table import format_people_table, format_spreadsheet, parse_people_table
from kinbase.albums.state import AlbumState
from kinbase.albums.store import STORE_FILE, AlbumStore, Origin, Revision
from kinbase.data.images.manifest import ManifestRecord
from kinbase.errors import FileAccessError
from kinbase.io.atomic import write_atomic
from kinbase.io.hashing import hash_bytes

TABLE_FILE = "people.csv"

_HISTORY_DIRECTORY = "history"
_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")


class SyncReport(NamedTuple):
    """A run's `changes`, their `summary`, and the backup of the table before them, if any."""

    changes: list[Change]
    summary: str | None
    previous_table: Path | None


class TableSync:
    """One run's update of the store. Constructing it reads and merges, and writes nothing.

    Args:
        directory: The output directory of `group`.
        manifest_records: The directory's crops, from which a missing store is rebuilt.
        force: See `TableEdits`.

    Attributes:
        store: The directory's store.
        state: The latest state, with the edits of the saved table.
        warnings: Sentences on what was not applied as it was saved.
    """

    def __init__(
        self, directory: Path, manifest_records: Iterable[ManifestRecord], force: bool
    ) -> None:
        self.store = AlbumStore(directory / STORE_FILE)
        self._directory = directory
        self._table_path = directory / TABLE_FILE
        self._content = self._read_table()
        self._parent = self.store.read_revision()
        self._previous = self._parent
        self._latest = self._parent
        if self._content.strip() and not self._parent.number:
            self._previous = Revision(1, "", build_state_from_manifest(manifest_records))
        self._is_edited = self._content not in (b"", format_people_table(self._parent))
        self._merge_result = self._merge(force)
        self.state = self._merge_result.state
        self.warnings = [*self._merge_result.warnings, *self._find_unread_workbooks()]

    def commit(self, state: AlbumState) -> SyncReport:
        """Store the merged edits and then `state`, and back up what they replace."""
        previous = self._previous
        history_directory = self._directory / _HISTORY_DIRECTORY
        if self._is_edited:
            file_name = f"{previous.number:04}-saved-{hash_bytes(self._content)[:8]}.csv"
            write_atomic(history_directory / file_name, self._content)
        states: list[tuple[Origin, AlbumState]] = [
            ("migration", previous.state),  # adds no revision to an existing store
            ("table", self.state),
            ("group", state),
        ]
        self._latest = self.store.commit(self._parent, states, self._merge_result.merged_cells)
        if not previous.state.faces:
            return SyncReport([], None, None)
        changes = list_changes(previous.state, state)
        summary = summarize_changes(changes)
        if not changes:
            return SyncReport(changes, summary, None)
        backup_path = history_directory / f"{previous.number:04}-people.csv"
        changes_path = history_directory / f"{previous.number:04}-changes.csv"
        stored_previous = previous if previous.tag else self.store.read_revision(previous.number)
        write_atomic(backup_path, format_people_table(stored_previous, is_backup=True))
        rows = [[*changes[0]], *([*change.values()] for change in changes)]
        write_atomic(changes_path, format_spreadsheet(rows))
        summary += f"\n{changes_path} lists them. To undo, copy {backup_path} over {TABLE_FILE}."
        return SyncReport(changes, summary, backup_path)

    def write_table(self) -> None:
        """Hand out the committed revision, unless the user saved the table during this run."""
        content = format_people_table(self._latest)
        if self._read_table() != self._content:
            self.warnings.append(
                f"{self._table_path} was saved during this run: run it again to apply those edits."
            )
        elif content != self._content:
            try:
                write_atomic(self._table_path, content)
            except FileAccessError as error:  # on Windows, Excel locks the file that it shows
                raise FileAccessError(
                    f"{error} Its edits are stored: close it, and run this again."
                ) from None

    def _read_table(self) -> bytes:
        return self._table_path.read_bytes() if self._table_path.exists() else b""

    def _merge(self, force: bool) -> MergeResult:
        state = self._previous.state
        if self._content.strip() and self._is_edited:
            table = parse_people_table(self._table_path, self._content, state)
            return merge_table(table, self.store, self._previous, force)
        warning = (
            f"{self._table_path} was missing or empty, and is rebuilt from {STORE_FILE}: to start "
            "afresh, delete both."
        )
        return MergeResult(
            state, {}, [warning] if state.faces and not self._content.strip() else []
        )

    def _find_unread_workbooks(self) -> list[str]:
        """Return a warning for each workbook that was saved in place of the table."""
        return [
            f"{path} is newer than {TABLE_FILE}, and is not read: save it as {TABLE_FILE}."
            for path in map(self._table_path.with_suffix, _WORKBOOK_SUFFIXES)
            if self._content
            and path.exists()
            and path.stat().st_mtime > self._table_path.stat().st_mtime
        ]
