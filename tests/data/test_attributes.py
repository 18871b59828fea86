"""Reading the `--attributes` table."""

from pathlib import Path

import numpy as np
import pytest

from kinbase.data.attributes import AttributeTable
from kinbase.errors import TableError

PATHS = ["F1/MID1/a.jpg", "F1/MID1/b.jpg", "F1/MID2/c.jpg", "F10/MID1/d.jpg"]


def read_table(text):
    Path("attributes.csv").write_text(text)
    return AttributeTable("attributes.csv")


def test_nearest_path_with_value_applies():
    table = read_table("path,site\nF1,north\nF1/MID1/,south\nF1/MID1/a.jpg,\nF1/MID1/b.jpg,east\n")
    assert table.get_categories("site", PATHS) == ["south", "east", "north", ""]


def test_spreadsheet_spellings_give_same_values():
    table = read_table("Photo Year;Image;Site\n1990,5;.\\F1\\MID2\\c.jpg;North\n;F10;NORTH\n")
    assert table.columns == ["Photo Year", "Site"]
    assert table.get_categories("site", PATHS) == ["", "", "North", "North"]
    np.testing.assert_equal(table.get_numbers("photo_year", PATHS[2:]), [1990.5, np.nan])


def test_zero_is_not_missing():
    assert read_table("path,age\nF1,30\nF1/MID2,0\n").get_numbers("age", PATHS)[2] == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,age\nF1,3\n", "header path"),
        ("path,year\nF1,3\n", "no column `age`.*year"),
        ("path,age\nF1,3\nF1,4\n", "line 3: F1 has two values"),
        ("path,age\nF1,3\nF10,old\n", "line 3: `age` is 'old'"),
        ("path,age\ntrain/F1,3\n", "like F1/MID1/a.jpg.*train/F1"),
    ],
)
def test_invalid_table_is_rejected(text, message):
    with pytest.raises(TableError, match=message):
        read_table(text).get_numbers("age", PATHS)
