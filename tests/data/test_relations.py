"""Reading a family's relation matrix."""

from pathlib import Path

import pytest

from kinbase.data.relations import read_relations

# Member 3 has no row, 1 → 4 is stated in one direction only, and 2 and 4 contradict each other.
INCONSISTENT_MATRIX = (
    "MID,1,2,3,4,5,Name,Gender\r\n"
    "1,0,5,4,4,4,a,Male\r\n"
    "2,5,0,4,4,0,,F\r\n"
    "4,0,2,2,0,2,c,m\r\n"
    "5,1,0,0,2,0,d,f\r\n"
)


def test_inconsistent_matrix_keeps_its_consistent_relations():
    Path("F0001.csv").write_bytes(INCONSISTENT_MATRIX.encode())
    assert read_relations(Path()).list_typed_pairs() == [
        ("MID1", "MID4", "fs"),
        ("MID1", "MID5", "fd"),
        ("MID4", "MID5", "sibs"),
    ]


@pytest.mark.parametrize("column_name", ["Sex", "Geschlecht"])
def test_gender_column_is_found_under_any_name(column_name):
    Path("mid.csv").write_text(
        f'MID,1,2,Name,{column_name}\n1,0,4,"Li, Bob Jr",Male\n2,1,0,Ann Li,F\n'
    )
    assert read_relations(Path()).list_typed_pairs() == [("MID1", "MID2", "fd")]


def test_corrupted_matrix_is_read_or_raises_kinbase_error(measure_rejection_rate):
    rejection_rate = measure_rejection_rate(
        INCONSISTENT_MATRIX, Path("mid.csv"), lambda path: read_relations(path.parent)
    )
    assert 0 < rejection_rate < 1
