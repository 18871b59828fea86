"""Reading pair, triplet and retrieval lists in every supported layout."""

from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from kinbase.data.columns import UnknownLayoutError
from kinbase.data.trials.reading import (
    read_any_list,
    read_pairs,
    read_retrieval_list,
    read_triplets,
)
from kinbase.errors import TableError
from kinbase.io.hashing import compute_fingerprint

PARENT = "F0001/MID1/P1_face0.jpg"
CHILD = "F0001/MID2/P2_face0.jpg"
UNRELATED = "F0002/MID1/P3_face0.jpg"
KIN_PAIR = f"{PARENT},{CHILD}"
NON_KIN_PAIR = f"{PARENT},{UNRELATED}"
STANDARD_LIST = f"index,p1,p2,ptype,label\n0,{KIN_PAIR},fs,1\n1,{NON_KIN_PAIR},ms,0\n"

ENTRIES = [(PARENT, CHILD), (PARENT, UNRELATED), (CHILD, PARENT), (CHILD, UNRELATED)]
TYPES = ["fs", "fs", "md", "md"]
LABELS = [1, 0, 1, 0]


def write_list(text, encoding="utf-8"):
    path = Path("list.csv")
    path.write_bytes(text.encode(encoding))
    return path


def format_trials(row_template):
    """Return one line for each of ENTRIES, formatted with `row_template`."""
    long_types = {"fs": "F-S", "md": "mother_daughter"}
    return [
        row_template.format(
            index=index,
            index_in_type=index % 2,
            fold=1 + index // 2,
            first=first,
            second=second,
            type=TYPES[index],
            long_type=long_types[TYPES[index]],
            label=LABELS[index],
            boolean=bool(LABELS[index]),
        )
        for index, (first, second) in enumerate(ENTRIES)
    ]


PAIR_LIST_VARIANTS = {
    "standard": STANDARD_LIST,
    "column alias": STANDARD_LIST.replace("label", "labels"),
    "semicolons and CRLF": STANDARD_LIST.replace(",", ";").replace("\n", "\r\n"),
    "tabs": STANDARD_LIST.replace(",", "\t"),
    "space after comma": STANDARD_LIST.replace(",", ", "),
    "upper case": STANDARD_LIST.replace("index,p1,p2", "Index,P1,P2").replace("fs", "FS"),
    "empty rows": STANDARD_LIST.replace("\n", "\n,,,,\n\n"),
    "title": f"Validation pairs, 2020\n\n{STANDARD_LIST}",
    "unnormalised paths": (
        STANDARD_LIST.replace("/MID", "\\MID").replace("F0001", "./F0001").replace("/P", "//P")
    ),
    "spaces without header": f"0 {PARENT} {CHILD} fs 1\n1 {PARENT} {UNRELATED} ms 0\n",
    "family IDs for labels": (
        f"p1,p2,ptype,fid1,fid2\n{KIN_PAIR},fs,F0001,F0001\n{NON_KIN_PAIR},ms,F0001,F0002\n"
    ),
    "unsorted with booleans": (
        f"index,p1,p2,ptype,label\n1,{NON_KIN_PAIR},ms,FALSE\n0,{KIN_PAIR},fs,TRUE\n"
    ),
}


@pytest.mark.parametrize("variant", PAIR_LIST_VARIANTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_pair_list_variants_give_the_same_trials(variant, encoding):
    trial_list = read_pairs(write_list(PAIR_LIST_VARIANTS[variant], encoding))
    assert trial_list.entries == [(PARENT, CHILD), (PARENT, UNRELATED)]
    assert trial_list.labels.tolist() == [1, 0]
    assert trial_list.types.tolist() == ["fs", "ms"]
    assert trial_list.index.tolist() == [0, 1]


def test_pair_list_needs_no_header_or_types():
    trial_list = read_pairs(write_list(f"{KIN_PAIR},1\n{NON_KIN_PAIR},0\n"))
    assert trial_list.labels.tolist() == [1, 0]


def test_fold_column_is_read():
    trial_list = read_pairs(write_list(f"fold,label,p1,p2\n1,1,{KIN_PAIR}\n2,0,{NON_KIN_PAIR}\n"))
    assert trial_list.folds.tolist() == [1, 2]


def test_kaggle_sample_submission_is_an_unlabeled_list():
    trial_list = read_pairs(write_list("img_pair,is_related\na-1.jpg-b.jpg,0\n"))
    assert trial_list.entries == [("a-1.jpg", "b.jpg")]
    assert trial_list.labels is None


@pytest.mark.parametrize(
    ("text", "expected_types"),
    [
        (
            f"father_img,mother_img,child_img,child_gender,label\n{KIN_PAIR},{UNRELATED},f,0\n",
            ["fmd"],
        ),
        (f"F,M,C,label\n{KIN_PAIR},{UNRELATED},0\n", None),
        (f"{PARENT} {CHILD} {UNRELATED} FMS 0\n", ["fms"]),
    ],
)
def test_triplet_list_variants_give_the_same_trials(text, expected_types):
    trial_list = read_triplets(write_list(text))
    types = None if trial_list.types is None else trial_list.types.tolist()
    assert trial_list.entries == [(PARENT, CHILD, UNRELATED)]
    assert trial_list.labels.tolist() == [0]
    assert types == expected_types


@pytest.mark.parametrize(
    "text",
    [
        f"index,path\n7,{UNRELATED}\n3,{PARENT}\n",
        f"7 {UNRELATED}\n3 {PARENT}\n",
        f",probe\n7,{UNRELATED}\n3,{PARENT}\n",
    ],
)
def test_retrieval_list_is_sorted_by_index(text):
    retrieval_list = read_retrieval_list(write_list(text))
    assert retrieval_list.paths == [PARENT, UNRELATED]
    assert retrieval_list.index.tolist() == [3, 7]
    assert retrieval_list.families == ["F0001", "F0002"]


@pytest.mark.parametrize("text", ["", "index,p1,p2,ptype\n"])
def test_list_without_rows_is_rejected(text):
    with pytest.raises(TableError, match=r"list\.csv") as error:
        read_pairs(write_list(text))
    assert not isinstance(error.value, UnknownLayoutError)


def test_unknown_layout_is_rejected():
    with pytest.raises(UnknownLayoutError, match=r"list\.csv"):
        read_pairs(write_list("left,right\nx,y\n"))


def test_pair_list_is_not_read_as_triplets():
    with pytest.raises(UnknownLayoutError, match=r"list\.csv"):
        read_triplets(write_list(STANDARD_LIST))


@pytest.mark.parametrize(
    ("text", "expected_location"),
    [
        (STANDARD_LIST.replace("ms,0", "ms,2"), "line 3: `label` .*'2'"),
        (STANDARD_LIST.replace("\n1,", "\n0,"), "line 3: index 0"),
        (STANDARD_LIST.replace(UNRELATED, ""), "line 3: `p2`"),
        (f"{KIN_PAIR},yes?\n{NON_KIN_PAIR},0\n", "line 1: `label`"),
        (f"{KIN_PAIR},\n{NON_KIN_PAIR},0\n", "line 1: `label`"),
        (f"{PARENT},,1\n{NON_KIN_PAIR},0\n", "line 1: `p2`"),
        (f"x,{KIN_PAIR},fs,1\n1,{NON_KIN_PAIR},ms,0\n", "line 1: `index`"),
    ],
)
def test_invalid_cell_is_reported_with_line_and_column(text, expected_location):
    with pytest.raises(TableError, match=expected_location):
        read_pairs(write_list(text))


def test_chinese_paths_are_decoded():
    trial_list = read_pairs(write_list(STANDARD_LIST.replace("F0002", "脚德椽结")))
    assert trial_list.entries[1][1].startswith("脚德椽结/")


@pytest.mark.parametrize("family", ["Müller", "É", "Zoë & Björn", "Þór", "São João", "Cœur"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_accented_paths_are_decoded(family, encoding):
    trial_list = read_pairs(write_list(STANDARD_LIST.replace("F0002", family), encoding))
    assert trial_list.entries[1][1].startswith(f"{family}/")


def test_kinfacew_directory_is_read_as_one_list():
    Path("meta").mkdir()
    for relation_type in ("fd", "ms"):
        rows = [
            [1, 1, f"{relation_type}_001_1.jpg", f"{relation_type}_001_2.jpg"],
            [2, 0, f"{relation_type}_002_1.jpg", f"{relation_type}_003_2.jpg"],
        ]
        savemat(f"meta/{relation_type}_pairs.mat", {"pairs": np.array(rows, object)})
    trial_list = read_pairs("meta")
    assert trial_list.entries[2] == ("mother-son/ms_001_1.jpg", "mother-son/ms_001_2.jpg")
    assert trial_list.folds.tolist() == [1, 2, 1, 2]
    assert trial_list.labels.tolist() == [1, 0, 1, 0]
    assert trial_list.types.tolist() == ["fd", "fd", "ms", "ms"]


@pytest.mark.parametrize(
    ("text", "read_list"),
    [
        (STANDARD_LIST, read_pairs),
        ("F,M,C,label\na/1.jpg,a/2.jpg,a/3.jpg,1\na/1.jpg,a/2.jpg,b/3.jpg,0\n", read_any_list),
        ("index,path,fid\n0,a/1,F1\n1,b/1,F2\n", read_any_list),
    ],
)
def test_corrupted_list_is_read_or_raises_kinbase_error(text, read_list, measure_rejection_rate):
    assert 0 < measure_rejection_rate(text, Path("list.csv"), read_list) < 1


@pytest.mark.parametrize(
    ("header", "row_template", "expected_types"),
    [
        ("", "VAL,{label},{first},{second}", None),
        ("", "{first} {second} {type} {label} X", TYPES),
        ("", "{index},{first},{second},{label}", None),
        ("", "{label};{type};{first};{second}", TYPES),
        ("", "{index_in_type} {first} {second} {type} {label}", TYPES),
        ("parent_image,child_image,pair_type,kin", "{first},{second},{type},{label}", TYPES),
        (
            "child,parent,relation,is_family,gender",
            "{second},{first},{long_type},{label},{index_in_type}",
            TYPES,
        ),
        ("index,p1,p2,ptype,label", "{index_in_type},{first},{second},{long_type},{label}", TYPES),
        ("p1,p2,is_related", "{first},{second},{label}.0", None),
        ("p1,p2,is_related,set", "{first},{second},{boolean},0", None),
        (",p1,p2,label,note", '{index},{first},{second},{label},"Rome, 2019; or so"', None),
    ],
)
def test_columns_are_inferred_from_content(header, row_template, expected_types):
    trial_list = read_pairs(write_list("\n".join([header, *format_trials(row_template)])))
    types = None if trial_list.types is None else trial_list.types.tolist()
    assert trial_list.entries == ENTRIES
    assert trial_list.labels.tolist() == LABELS
    assert trial_list.index.tolist() == [0, 1, 2, 3]
    assert trial_list.folds is None
    assert types == expected_types


def test_fold_column_is_inferred_without_header():
    lines = format_trials("{fold},{label},{first},{second}\n")
    trial_list = read_pairs(write_list("".join(lines)))
    assert trial_list.folds.tolist() == [1, 1, 2, 2]
    assert trial_list.labels.tolist() == LABELS


def test_two_possible_label_columns_are_rejected():
    with pytest.raises(TableError, match="column 3 and column 4"):
        read_pairs(write_list(f"{KIN_PAIR},1,0\n{NON_KIN_PAIR},0,1\n"))


def test_pair_paths_keep_spaces_and_quoted_commas():
    text = 'Mum 2019.jpg,"Ann, Rome.jpg",1\nMum 2019.jpg,Bob 2.jpg,0\n'
    assert read_pairs(write_list(text)).entries == [
        ("Mum 2019.jpg", "Ann, Rome.jpg"),
        ("Mum 2019.jpg", "Bob 2.jpg"),
    ]


@pytest.mark.parametrize("header", ["", "path\n", "My photos\n"])
def test_retrieval_paths_keep_spaces(header):
    retrieval_list = read_retrieval_list(write_list(f"{header}Mum 2019.jpg\nAnn in Rome.jpg\n"))
    assert retrieval_list.paths == ["Mum 2019.jpg", "Ann in Rome.jpg"]


def test_fingerprint_of_a_long_list_is_the_hash_of_its_sorted_paths():
    paths = [f"{prefix}F{index}/M/x.jpg" for index in range(150) for prefix in ("", "a/")]
    entries = np.random.default_rng(0).choice(paths, (10_500, 2)).tolist()
    trial_list = read_pairs(write_list("\n".join(["p1,p2", *map(",".join, entries)])))
    trials = sorted([path.split("/")[-3:] for path in entry] for entry in entries)
    assert trial_list.compute_fingerprint() == compute_fingerprint(trials)
