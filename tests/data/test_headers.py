"""A table's header is found on any row, and only a title is dropped."""

from pathlib import Path

import pytest

from kinbase.data.family_groups import read_family_groups
from kinbase.data.images.landmarks import read_landmarks
from kinbase.data.relations import read_relations
from kinbase.data.trials.predictions import read_predictions
from kinbase.data.trials.reading import read_pairs, read_retrieval_list, read_triplets
from kinbase.errors import TableError

ROW_COUNT = 50
INDICES = range(ROW_COUNT)
LABELS = [index % 2 for index in INDICES]
ENTRIES = [(f"F{index}/MID1/a.jpg", f"F{index}/MID2/b.jpg") for index in INDICES]
PAIR_LINES = [f"{first},{second},{index % 2}" for index, (first, second) in enumerate(ENTRIES)]

header_indices = pytest.mark.parametrize("header_index", [0, 1, 7, 30, ROW_COUNT])


def write_table(header, lines, header_index=0, title="", name="table.csv"):
    path = Path(name)
    path.write_text("\n".join([title, *lines[:header_index], header, *lines[header_index:]]))
    return path


@header_indices
@pytest.mark.parametrize("title", ["", "My groups", "My groups,", "Groups, 2020"])
def test_groups_above_the_header_are_kept(header_index, title):
    expected = {f"F{index}": ("north", "south", "3")[index % 3] for index in INDICES}
    lines = [f"{family},{group}" for family, group in expected.items()]
    assert read_family_groups(write_table("fid,group", lines, header_index, title)) == expected


def test_groups_without_digits_above_the_header_are_kept():
    path = write_table("Family,Group", ["Abe,east", "Bell,west", "Li,east"], header_index=2)
    assert read_family_groups(path) == {"ABE": "east", "BELL": "west", "LI": "east"}


@header_indices
@pytest.mark.parametrize("header", ["p1,p2,label", "left,right,is_kin", "left right kin"])
def test_pairs_above_the_header_are_kept(header_index, header):
    lines = PAIR_LINES if "," in header else [line.replace(",", " ") for line in PAIR_LINES]
    trial_list = read_pairs(write_table(header, lines, header_index))
    assert trial_list.entries == ENTRIES
    assert trial_list.labels.tolist() == LABELS


@header_indices
def test_header_among_the_rows_orders_the_triplet_columns(header_index):
    lines = [f"{index}/c.jpg,{index}/m.jpg,{index}/f.jpg,1" for index in INDICES]
    trial_list = read_triplets(write_table("child,mother,father,label", lines, header_index))
    assert trial_list.entries == [(f"{i}/f.jpg", f"{i}/m.jpg", f"{i}/c.jpg") for i in INDICES]


@header_indices
def test_gallery_images_above_the_header_are_kept(header_index):
    lines = [f"{index},{index}.jpg,family{index}" for index in INDICES]
    gallery = read_retrieval_list(write_table("index,path,fid", lines, header_index))
    assert gallery.families == [f"FAMILY{index}" for index in INDICES]


@header_indices
def test_predictions_above_the_header_are_kept(header_index):
    trial_list = read_pairs(write_table("p1,p2,label", PAIR_LINES, name="pairs.csv"))
    lines = [f"{index / 100},{index}" for index in reversed(INDICES)]
    predictions = read_predictions(write_table("score,index", lines, header_index), trial_list)
    assert predictions.values.tolist() == [index / 100 for index in INDICES]


@header_indices
def test_landmarks_above_the_header_are_kept(header_index):
    lines = [f"{index}.jpg,30,40,70,40,50,60,35,80,65,80" for index in INDICES]
    path = write_table("path,x1,y1,x2,y2,x3,y3,x4,y4,x5,y5", lines, header_index)
    assert list(read_landmarks(path)) == [f"{index}.jpg" for index in INDICES]


@pytest.mark.parametrize("header_index", range(4))
def test_members_above_the_header_are_kept(header_index):
    lines = ["1,0,5,4,Al,m", "2,5,0,4,Bo,f", "3,1,1,0,Cy,f"]
    write_table("MID,1,2,3,Name,Gender (M/F)", lines, header_index, name="mid.csv")
    expected = [("MID1", "MID3", "fd"), ("MID2", "MID3", "md")]
    assert read_relations(Path()).list_typed_pairs() == expected


def test_invalid_row_above_the_header_is_reported():
    path = write_table("p1,p2,label", ["a.jpg,b.jpg,maybe", *PAIR_LINES], header_index=5)
    with pytest.raises(TableError, match="line 2: `label`"):
        read_pairs(path)


def test_first_probe_without_a_header_is_kept():
    assert read_retrieval_list(write_table("0,s0", ["1,s1", "2,s2"])).paths == ["s0", "s1", "s2"]


@pytest.mark.parametrize(
    ("header", "suffix"),
    [
        ("p1,p2,kin (1/0)", ""),
        ("p1,p2,Related? [yes/no]", ""),
        ("father/mother,child,label", ""),
        ("father/mother,son/daughter,kin (1=yes; 0=no)", ""),
        ("p1,p2,label,Date/Place", ",2019/Rome"),
        ("a,b,label,Date/Place", ",Rome"),
        ("p1,p2,label,from notes.txt", ",1"),
    ],
)
def test_header_cell_may_resemble_a_path(header, suffix):
    trial_list = read_pairs(write_table(header, [line + suffix for line in PAIR_LINES]))
    assert trial_list.entries == ENTRIES
    assert trial_list.labels.tolist() == LABELS


@pytest.mark.parametrize("header_index", [0, ROW_COUNT])
@pytest.mark.parametrize(
    "column", ["same_sex", "unrelated", "Non-Kin", "same person", "kin (0=yes)", "Left/Right"]
)
def test_binary_column_with_unclear_name_is_not_ground_truth(column, header_index):
    trial_list = read_pairs(write_table(f"a,b,{column}", PAIR_LINES, header_index))
    assert trial_list.entries == ENTRIES
    with pytest.raises(TableError) as raised:
        trial_list.require_labels()
    assert f"`{column}`" in str(raised.value)


def test_header_without_a_name_for_row_numbers_is_not_a_title():
    lines = [f"{index},{line}" for index, line in enumerate(PAIR_LINES)]
    with pytest.raises(TableError, match=r"table\.csv"):
        read_pairs(write_table("a,b,same_sex", lines))


def test_kinship_column_is_chosen_among_binary_columns():
    lines = [f"{line},{int(index % 3 == 0)}" for index, line in enumerate(PAIR_LINES)]
    trial_list = read_pairs(write_table("p1,p2,Same Family,same_sex", lines))
    assert trial_list.labels.tolist() == LABELS
    assert trial_list.label_column == "Same Family"


def test_group_spellings_with_combining_accents_are_one_group():
    path = Path("groups.csv")
    path.write_text("fid,group\nF1,R\u00e9\nF2,re\u0301\n", encoding="utf-8")
    assert set(read_family_groups(path).values()) == {"R\u00e9"}
