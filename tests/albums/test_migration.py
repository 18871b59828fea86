"""The output of 0.3.0's `group`, as it was written and as users have since changed it."""

import shutil
from pathlib import Path

import pytest
from helpers import read_csv
from stored.write_stored import COMPUTE_OPTIONS

import kinbase

TABLE = Path("crops-people/people.csv")
NAMES = ["José", "José", "Ann", "Ann", "", "person-0001", "person-0008", "person-0006"]


@pytest.fixture(autouse=True)
def original_text(isolated_environment):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored" / "93bc809.zip", ".")
    return TABLE.read_text(encoding="utf-8")


def run_group():
    result = kinbase.group(
        "crops", model="best", output="crops-people", aligned=True, **COMPUTE_OPTIONS
    )
    assert (result["new_faces"], result["stale"]) == (0, [])
    return read_csv(TABLE)


def get_names(rows):
    return [row["person"] for row in rows]


def test_crops_keep_their_paths():
    crop_paths = sorted(Path("crops-people").rglob("*.jpg"))
    run_group()
    assert sorted(Path("crops-people").rglob("*.jpg")) == crop_paths


def test_edits_in_table_sorted_with_its_header_are_applied(original_text):
    lines = original_text.replace("person-0008", "Bo").splitlines(keepends=True)
    TABLE.write_text("".join(sorted(lines)), encoding="utf-8")
    assert get_names(run_group()) == [*NAMES[:6], "Bo", NAMES[7]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig"])
def test_table_that_excel_opened_as_cp1252_is_repaired(original_text, encoding):
    displayed_text = original_text.replace("the lake", "the café").encode().decode("cp1252")
    TABLE.write_text(displayed_text.replace("Ann", "Zoë"), encoding=encoding, newline="\r\n")
    rows = run_group()
    assert get_names(rows) == ["José", "José", "Zoë", "Zoë", *NAMES[4:]]
    assert rows[0]["note"] == "at the café"


def test_escape_of_030_is_removed(original_text):
    TABLE.write_text(original_text.replace("at the lake", "./-5"), encoding="utf-8")
    assert run_group()[0]["note"] == "-5"


def test_filtered_table_recovers_names_from_crop_directories(original_text):
    TABLE.write_text("".join(original_text.splitlines(keepends=True)[:3]), encoding="utf-8")
    assert get_names(run_group()) == NAMES


def test_names_follow_photos_swapped_before_the_upgrade():
    Path("crops/IMG_0000.jpg").rename("swapped")
    Path("crops/IMG_0002.jpg").rename("crops/IMG_0000.jpg")
    Path("swapped").rename("crops/IMG_0002.jpg")
    assert get_names(run_group()) == ["Ann", "José", "José", *NAMES[3:]]


def test_path_corrected_by_the_user_keeps_its_name(original_text):
    Path("crops/IMG_0007.jpg").rename("crops/new.jpg")
    edited_text = original_text.replace("IMG_0007.jpg,1,person-0006", "new.jpg,1,Bo")
    TABLE.write_text(edited_text, encoding="utf-8")
    assert get_names(run_group()) == [*NAMES[:7], "Bo"]


def test_030_table_saved_after_the_upgrade_keeps_later_edits(original_text):
    run_group()
    TABLE.write_bytes(TABLE.read_bytes().replace(b"person-0008", b"Bo"))
    run_group()
    TABLE.write_text(original_text.replace("person-0006", "Cy"), encoding="utf-8")
    assert get_names(run_group()) == [*NAMES[:6], "Bo", "Cy"]
