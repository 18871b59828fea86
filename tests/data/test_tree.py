"""Grouping directory trees of various layouts into families and members."""

import shutil

import pytest

from kinbase.data.tree import read_dataset_tree
from kinbase.errors import DatasetError


def count_images(root):
    """Return the number of images of each member, by family."""
    return {
        family.name: {member: len(paths) for member, paths in family.members.items()}
        for family in read_dataset_tree(root).families
    }


def test_extraneous_files_of_a_fiw_download_are_ignored(create_tree):
    extraneous_files = [
        "download/F0001/unrelated_and_nonfaces/P9_face0.jpg",
        "download/F0001/MID1/._P1.jpg",
        "download/F0001/MID1/Thumbs.db",
        "download/F0001/group.jpg",
    ]
    first_images = ["download/F0001/MID1/P1_face0.jpg", "download/F0001/MID1/more/P7_face0.JPG"]
    second_images = ["download/F0002/MID1/P3_face0.jpg", "download/F0002/MID1/P4_face0.jpg.jpg"]
    tree = read_dataset_tree(create_tree(*extraneous_files, *first_images, *second_images))
    assert {family.name: family.members for family in tree.families} == {
        "F0001": {"MID1": first_images},
        "F0002": {"MID1": second_images},
    }


@pytest.mark.parametrize("member", ["MID1", "person1"])
def test_families_with_the_same_name_in_two_collections_stay_separate(create_tree, member):
    root = create_tree(f"a/X1/{member}/x.jpg", f"b/X1/{member}/x.jpg", f"b/X2/{member}/x.jpg")
    assert count_images(root) == {name: {member: 1} for name in ("X2", "a/X1", "b/X1")}


def test_duplicated_family_directories_are_merged(create_tree):
    root = create_tree("F1/MID1/x.jpg", "faces/F1/MID2/y.jpg", "F2/MID1/x.jpg")
    shutil.copytree(root / "F1/MID1", root / "faces/F1/MID1")
    assert count_images(root) == {"F1": {"MID1": 1, "MID2": 1}, "F2": {"MID1": 1}}


@pytest.mark.parametrize("prefix", ["", "download/"])
def test_families_with_and_without_mid_directories_can_be_mixed(create_tree, prefix):
    images = ("F1/MID1/x.jpg", "F1/junk/x.jpg", "F2/person1/x.jpg", "F2/ann/2010/x.jpg")
    root = create_tree(*(prefix + image for image in images))
    assert count_images(root) == {"F1": {"MID1": 1}, "F2": {"person1": 1, "ann": 1}}


@pytest.mark.parametrize(
    ("directories", "expected_counts"),
    [
        (("dad/2010", "dad/2011", "ann/2010"), {"dad": 2, "ann": 1}),
        (("dad/rome", "dad/home", "mum/rome"), {"dad": 2, "mum": 1}),
        (("dad", "dad/rome", "ann/x/y"), {"dad": 2, "ann": 1}),
    ],
)
@pytest.mark.parametrize("prefix", ["", "download/"])
def test_member_subdirectories_are_not_members(create_tree, directories, expected_counts, prefix):
    images = [
        f"{prefix}{family}/{directory}/x.jpg"
        for family in ("Smith", "Li")
        for directory in directories
    ]
    assert count_images(create_tree(*images)) == {"LI": expected_counts, "SMITH": expected_counts}


def test_ambiguous_family_depth_is_rejected(create_tree):
    root = create_tree("Li/ann/rome/x.jpg", "Smith/bob/home/x.jpg")
    with pytest.raises(DatasetError, match="Li or ann"):
        read_dataset_tree(root)
