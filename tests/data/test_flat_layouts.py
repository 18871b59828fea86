"""Data sets whose directories are not families and members."""

from pathlib import Path

import pytest
from helpers import read_csv

import kinbase
from kinbase.data.face_table import FaceTable
from kinbase.data.tree import read_dataset_tree
from kinbase.errors import DatasetError, InsufficientDataError

TSKINFACE_FAMILIES = [f"{kind}-{index}" for kind in ("FMD", "FMS", "FMSD") for index in (1, 2, 3)]


def split_file_name(path):
    """Return the family and the role of a TSKinFace crop."""
    return Path(path).stem.rsplit("-", 1)


@pytest.fixture
def tskinface(create_tree):
    paths = []
    for family in TSKINFACE_FAMILIES:
        kind = family.split("-")[0]
        paths.append(f"TSKinFace_source/{kind}/{family}.jpg")
        for version in ("TSKinFace_cropped", "larger"):
            paths += [f"{version}/{kind}/{family}-{role}.jpg" for role in kind]
    return create_tree(*paths)


def test_tskinface_families_come_from_file_names(tskinface):
    families = read_dataset_tree(tskinface).families
    assert {family.name: set(family.members) for family in families} == {
        name: set(name.split("-")[0]) for name in TSKINFACE_FAMILIES
    }


@pytest.mark.parametrize("kin", [False, True])
def test_tskinface_pairs_are_kin_only_within_a_family(tskinface, kin):
    kinbase.pairs(tskinface, output="pairs.csv", count=40, kin=kin)
    for row in read_csv("pairs.csv"):
        is_same_family = split_file_name(row["p1"])[0] == split_file_name(row["p2"])[0]
        assert row["label"] == str(int(is_same_family))


def test_tskinface_triplets_follow_the_roles(tskinface):
    kinbase.pairs(tskinface, output="triplets.csv", count=40, track=2)
    for row in read_csv("triplets.csv"):
        roles = [split_file_name(row[column])[1] for column in ("father", "mother", "child")]
        assert "".join(roles).lower() == row["ptype"]


def test_tskinface_list_paths_name_their_families():
    faces = FaceTable(["FMD/FMD-1-F.jpg", "FMD/FMD-2-F.jpg", "FMS/FMS-1-F.png"])
    assert faces.get_families() == {"FMD-1", "FMD-2", "FMS-1"}


@pytest.mark.parametrize(
    "directories",
    [
        ("train/Smith", "train/Li", "val/Jones"),
        ("fold1/a", "fold1/b", "fold2/a"),
        ("Cornell_cropped/01", "Cornell_cropped/02", "Cornell_source/01"),
        ("asian/Parents", "asian/Children", "european/Parents"),
        ("I/father-son", "I/mother-dau", "II/father-son"),
    ],
    ids=lambda directories: directories[0],
)
def test_splits_and_categories_are_not_families(create_tree, directories):
    paths = [f"{directory}/{index}.jpg" for directory in directories for index in (1, 2)]
    assert not FaceTable(paths).get_families()
    with pytest.raises(InsufficientDataError, match="fewer than two families"):
        read_dataset_tree(create_tree(*paths))


@pytest.mark.parametrize("names", [("father", "son"), ("012_F", "012_M"), ("1parent", "1child")])
def test_member_directory_with_several_people_is_rejected(create_tree, names):
    directories = ("north/a", "north/b", "south/a")
    root = create_tree(*(f"{directory}/{name}.jpg" for directory in directories for name in names))
    with pytest.raises(DatasetError, match="several people"):
        read_dataset_tree(root)


def test_family_name_may_end_like_a_split(create_tree):
    root = create_tree("Duval/ann/mum.jpg", "Duval/ann/rome.jpg", "McGraw/bob/1.jpg")
    assert [family.name for family in read_dataset_tree(root).families] == ["DUVAL", "MCGRAW"]
