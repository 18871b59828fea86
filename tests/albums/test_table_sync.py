"""Merging a saved `people.csv` into the store. No image or model is involved."""

import csv
import io
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import read_csv, write_csv

from kinbase.albums.state import AlbumState, StoredFace
from kinbase.albums.store import AlbumStore
from kinbase.albums.table_sync import TableSync
from kinbase.errors import DatasetError, NewerFormatError, OutputLockedError, TableError

TABLE = Path("people.csv")
STORE = Path("people.sqlite")
NAMES = {
    "0.jpg": "person-0001",
    "1.jpg": "person-0002",
    "2.jpg": "person-0001",
    "Noël.jpg": "José",
    "x.jpg": "Ann",
    "y.jpg": "Ann",
    "z.jpg": "",
}


def run_sync(new_names=None, force=False):
    """Merge the table, add a face for each {path: person}, and write the table."""
    sync = TableSync(Path(), [], force)
    faces = dict(sync.state.faces)
    next_face_id = sync.state.next_face_id
    for path, person in (new_names or {}).items():
        faces[next_face_id] = StoredFace(path, f"hash {path}", 1, (0, 0, 9, 9), 0.5, person)
        next_face_id += 1
    report = sync.commit(AlbumState(faces, sync.state.note_columns, next_face_id))
    sync.write_table()
    return report, sync.warnings


@pytest.fixture(autouse=True)
def first_table(isolated_environment):
    run_sync(NAMES)
    return TABLE.read_bytes()


def read_column(column="person"):
    return {row["path"]: row[column] for row in read_csv(TABLE)}


def edit_column(cells_by_path, column="person"):
    rows = read_csv(TABLE)
    for row in rows:
        row[column] = cells_by_path.get(row["path"], row.get(column, ""))
    write_csv(TABLE, rows)


def delete_columns(*columns):
    rows = read_csv(TABLE)
    write_csv(TABLE, [{key: row[key] for key in row if key not in columns} for row in rows])


def delete_rows(*paths):
    write_csv(TABLE, [row for row in read_csv(TABLE) if row["path"] not in paths])


def resave(transform=list, encoding="utf-8", read_encoding="utf-8-sig", **dialect):
    """Save the table again as a spreadsheet would, after `transform` of its rows."""
    rows = [*csv.reader(io.StringIO(TABLE.read_bytes().decode(read_encoding), newline=""))]
    with TABLE.open("w", encoding=encoding, errors="replace", newline="") as file:
        csv.writer(file, **dialect).writerows(transform(rows))


SPREADSHEET_SAVES = {
    "sorted with header": lambda: resave(sorted),
    "header last": lambda: resave(lambda rows: rows[::-1]),
    "columns reversed": lambda: resave(lambda rows: [row[::-1] for row in rows]),
    "title": lambda: resave(lambda rows: [["Our family"], [], *rows]),
    "total": lambda: resave(lambda rows: [*rows, ["Total", "7", "", "", "", "", "", "3.5"]]),
    "concatenated": lambda: resave(lambda rows: rows * 2),
    "empty columns": lambda: resave(lambda rows: [["", *row, "", ""] for row in rows]),
    "windows semicolons": lambda: resave(encoding="cp1252", delimiter=";"),
    "macintosh": lambda: resave(encoding="mac_roman", lineterminator="\r"),
    "unicode text": lambda: resave(encoding="utf-16", delimiter="\t"),
    "header in words": lambda: resave(
        lambda rows: [[cell.replace("_", " ").title() for cell in rows[0]], *rows[1:]]
    ),
    "all quoted": lambda: resave(read_encoding="utf-8", quoting=csv.QUOTE_ALL),
    "opened as cp1252": lambda: resave(read_encoding="cp1252", encoding="utf-8-sig"),
    "opened as mac roman": lambda: resave(read_encoding="mac_roman"),
    "one column": lambda: resave(lambda rows: [[",".join(row)] for row in rows]),
    "one column and more": lambda: resave(
        lambda rows: [[",".join(row), ""] for row in rows], delimiter=";"
    ),
}


@pytest.mark.parametrize("deleted_columns", [(), ("kinbase_id",), ("kinbase_id", "left", "score")])
@pytest.mark.parametrize("save", SPREADSHEET_SAVES)
def test_only_the_edit_survives_a_spreadsheet(save, deleted_columns):
    edit_column({"1.jpg": "Renée"})
    delete_columns(*deleted_columns)
    SPREADSHEET_SAVES[save]()
    report, _ = run_sync()
    assert read_column() == NAMES | {"1.jpg": "Renée"}
    assert len(report.changes) == 1
    assert len(read_csv(TABLE)[0]) == 9


def test_table_starts_with_bom(first_table):
    assert first_table.startswith(b"\xef\xbb\xbfpath,")


def test_total_row_is_reported():
    SPREADSHEET_SAVES["total"]()
    _, [warning] = run_sync()
    assert "line 9" in warning


@pytest.mark.parametrize(
    "note", ["-5", "+1.5", "007", " a  b ", 'a "b", c; d', "a\nb", "./-x", "'quoted'", "CAFÉ’S"]
)
def test_note_comes_back_exactly(note):
    edit_column({"0.jpg": note}, "Date/Place")
    for _ in range(2):
        run_sync()
        resave()
    assert read_column("Date/Place")["0.jpg"] == note


@pytest.mark.parametrize("note", ["=1+1", "-5+A1", "@SUM(A1)", "+49 170", " =A1", "\t=A1"])
def test_formula_is_escaped_once(note):
    edit_column({"0.jpg": note}, "note")
    for _ in range(2):
        run_sync()
        resave()
    assert read_column("note")["0.jpg"] == f"'{note}"


def test_padding_after_delimiters_is_not_part_of_a_note():
    edit_column({"0.jpg": "lake"}, "note")
    TABLE.write_bytes(TABLE.read_bytes().replace(b",", b", "))
    run_sync()
    assert read_column("note")["0.jpg"] == "lake"


def test_formula_after_semicolon_is_quoted():
    edit_column({"0.jpg": "a;=1+1"}, "note")
    run_sync()
    assert b'"a;=1+1"' in TABLE.read_bytes()


def test_repeated_and_blank_headers_keep_their_notes():
    resave(lambda rows: [[*rows[0], "n", "n"], [*rows[1], "a", "b", "c"], *rows[2:]])
    run_sync()
    header, first_row = TABLE.read_text(encoding="utf-8").splitlines()[:2]
    assert header.endswith(",n,n,")
    assert first_row.endswith(",a,b,c")


@pytest.mark.parametrize(
    ("text", "saved_cell"),
    [
        ("007", "7"),
        ("0.50", "0,5"),
        ("1e5", "1.00E+05"),
        ("123456789012345678", "1.23457E+17"),
        ("+4917012", "4917012"),
        ("50%", "50.00%"),
        ("2020-01-02", "1/2/2020"),
        ("2020-01-02", "02.01.20"),
        ("2020-01-02", "43832"),
        ("1/2", "02-Jan"),
        ("May 1990", "May-90"),
        ("14:30", "02:30:00 PM"),
        ("True", "TRUE"),
        ("李明", "??"),
        ("Łukasz", "Lukasz"),
        ("Bo", "#NAME?"),
    ],
)
@pytest.mark.parametrize("column", ["person", "note"])
def test_coerced_cell_keeps_its_text(column, text, saved_cell):
    edit_column({"0.jpg": text}, column)
    run_sync()
    edit_column({"0.jpg": saved_cell}, column)
    resave(encoding="cp1252")
    _, [warning] = run_sync()
    assert read_column(column)["0.jpg"] == text
    assert saved_cell in warning


@pytest.mark.parametrize(
    ("text", "edited_text"),
    [
        ("7", "007"),
        ("1990", "1991"),
        ("2020-01-02", "2020-02-01"),
        ("2020-01-02", "1/2/1920"),
        ("May 1990", "5 June 1990"),
        ("May", "may"),
        ("José", "Jose"),
        ("Łukasz", "Lukasz"),
    ],
)
def test_similar_text_is_an_edit(text, edited_text):
    for cell in (text, edited_text):
        edit_column({"0.jpg": cell}, "note")
        run_sync()
    assert read_column("note")["0.jpg"] == edited_text


def test_copy_of_coerced_name_joins_that_person():
    edit_column({"0.jpg": "007"})
    run_sync()
    edit_column({"0.jpg": "7", "z.jpg": "7"})
    run_sync()
    assert read_column() == NAMES | {"0.jpg": "007", "z.jpg": "007"}


def test_new_name_is_decoded_in_the_code_page_of_known_names():
    edit_column({"0.jpg": "Анна"})
    run_sync()
    edit_column({"1.jpg": "Борис"})
    resave(encoding="cp1251")
    run_sync()
    assert read_column() == NAMES | {"0.jpg": "Анна", "1.jpg": "Борис"}


def test_deleted_row_unassigns_its_face():
    delete_rows("1.jpg", "x.jpg")
    run_sync()
    assert read_column() == NAMES | {"1.jpg": "", "x.jpg": ""}


@pytest.mark.parametrize("paths", [("x.jpg", "y.jpg"), ("0.jpg", "1.jpg", "2.jpg", "x.jpg")])
def test_filtered_rows_are_restored(paths):
    delete_rows(*paths)
    _, [warning] = run_sync()
    assert read_column() == NAMES
    assert "restored" in warning


@pytest.mark.parametrize("remove", [TABLE.unlink, lambda: TABLE.write_text("")])
def test_missing_table_is_rebuilt(first_table, remove):
    remove()
    _, [warning] = run_sync()
    assert TABLE.read_bytes() == first_table
    assert "afresh" in warning


def test_deleted_column_is_removed():
    edit_column({"0.jpg": "at the lake"}, "note")
    run_sync()
    delete_columns("note")
    report, _ = run_sync()
    assert "note" not in read_csv(TABLE)[0]
    assert read_csv(report.previous_table)[0]["note"] == "at the lake"


def sort_column_alone(column, reverse=False):
    cells = sorted(read_column(column).values(), key=str.casefold, reverse=reverse)
    edit_column(dict(zip(NAMES, cells, strict=True)), column)


def replace_text(old, new):
    TABLE.write_bytes(TABLE.read_bytes().replace(old, new, 1))


def append_conflicting_row():
    rows = read_csv(TABLE)
    write_csv(TABLE, [rows[0] | {"person": "A"}, *rows[1:], rows[0] | {"person": "B"}])


AMBIGUOUS_EDITS = {
    "sorted without the others": lambda: sort_column_alone("person"),
    "belongs to another row": lambda: sort_column_alone("kinbase_id", reverse=True),
    "has no header": lambda: resave(lambda rows: rows[1:]),
    "two `person` columns": lambda: resave(lambda rows: [[*row, row[2]] for row in rows]),
    "not under their headers": lambda: replace_text(b"Ann", b"Smith, Ann"),
    "quotation mark": lambda: replace_text(b"Ann", b'"Ann'),
    "earlier row of the same face": append_conflicting_row,
    "another output directory": lambda: edit_column({"0.jpg": "f1-00000000"}, "kinbase_id"),
}


@pytest.mark.parametrize("message", AMBIGUOUS_EDITS)
def test_ambiguous_table_is_rejected(message):
    AMBIGUOUS_EDITS[message]()
    with pytest.raises(TableError, match=message):
        run_sync()


@pytest.mark.parametrize("deleted_columns", [(), ("kinbase_id",)])
def test_older_copy_keeps_later_faces_names_and_notes(first_table, deleted_columns):
    edit_column({"z.jpg": "Bo"})
    edit_column({"z.jpg": "at the lake"}, "note")
    run_sync({"new.jpg": "person-0003"})
    TABLE.write_bytes(first_table)
    edit_column({"1.jpg": "Cy"})
    delete_columns(*deleted_columns)
    run_sync()
    assert read_column() == NAMES | {"z.jpg": "Bo", "1.jpg": "Cy", "new.jpg": "person-0003"}
    assert read_column("note")["z.jpg"] == "at the lake"


def test_rename_in_older_copy_includes_later_faces(first_table):
    run_sync({"new.jpg": "person-0001"})
    for name in ("Bo", "Bob"):
        TABLE.write_bytes(first_table)
        edit_column({"0.jpg": name, "2.jpg": name})
        run_sync()
        assert read_column()["new.jpg"] == name


def test_former_name_in_older_copy_means_the_renamed_person(first_table):
    edit_column({"1.jpg": "Bo"})
    run_sync()
    TABLE.write_bytes(first_table)
    edit_column({"z.jpg": "person-0002"})
    run_sync()
    assert read_column() == NAMES | {"1.jpg": "Bo", "z.jpg": "Bo"}


def test_edit_saved_twice_does_not_undo_later_edit():
    edit_column({"1.jpg": "Bo"})
    open_copy = TABLE.read_bytes()
    run_sync()
    edit_column({"1.jpg": "Bob"})
    run_sync()
    TABLE.write_bytes(open_copy)
    run_sync()
    assert read_column()["1.jpg"] == "Bob"


@pytest.mark.parametrize(("late_name", "expected"), [("Cy", "Cy"), ("", "Bo")])
def test_conflict_is_reported_and_never_erases(first_table, late_name, expected):
    edit_column({"1.jpg": "Bo"})
    run_sync()
    TABLE.write_bytes(first_table)
    edit_column({"1.jpg": late_name})
    _, [warning] = run_sync()
    assert read_column()["1.jpg"] == expected
    assert "'Bo'" in warning


def test_table_saved_during_run_is_merged_by_the_next():
    sync = TableSync(Path(), [], False)
    edit_column({"1.jpg": "Bo"})
    sync.commit(replace(sync.state, note_columns=("note",)))
    sync.write_table()
    assert "during this run" in sync.warnings[0]
    run_sync()
    assert read_column()["1.jpg"] == "Bo"


def test_changes_are_listed():
    edit_column({"1.jpg": "Bo"})
    report, _ = run_sync({"new.jpg": "Ann"})
    assert [[*row.values()] for row in read_csv("history/0001-changes.csv")] == [
        ["person", "1.jpg", "1", "person-0002", "Bo"],
        ["added", "new.jpg", "1", "", "Ann"],
    ]
    assert "1 with another person, 1 added" in report.summary


def test_backup_restores_names_after_later_runs():
    edit_column(dict.fromkeys(NAMES, "Oops"))
    report, _ = run_sync()
    run_sync({"new.jpg": "Bo"})
    shutil.copyfile(report.previous_table, TABLE)
    run_sync()
    assert read_column() == NAMES | {"new.jpg": "Bo"}


def test_saved_table_is_archived_unchanged():
    SPREADSHEET_SAVES["total"]()
    saved_content = TABLE.read_bytes()
    run_sync()
    assert [path.read_bytes() for path in Path("history").glob("*-saved-*")] == [saved_content]


def test_commit_on_outdated_parent_is_rejected():
    store = AlbumStore(STORE)
    parent = store.read_revision()
    run_sync({"new.jpg": "Bo"})
    with pytest.raises(OutputLockedError):
        store.commit(parent, [("table", AlbumState())], {})


def test_newer_store_is_rejected():
    with closing(sqlite3.connect(STORE)) as connection:
        connection.execute("PRAGMA user_version = 3")
    with pytest.raises(NewerFormatError):
        run_sync()


def test_damaged_store_is_reported_and_rebuilt_from_table():
    STORE.write_bytes(b"damaged" * 100)
    with pytest.raises(DatasetError, match="delete it"):
        run_sync()
    STORE.unlink()
    run_sync()
    assert read_column() == NAMES
