"""The lists that `kinbase pairs` samples."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
from helpers import read_csv

import kinbase
from kinbase.errors import DatasetError, OutputConflictError

# In each synthetic family, members 1 to 4 are father, mother, son and daughter.
TYPE_BY_MEMBER_IDS = {(1, 3): "fs", (1, 4): "fd", (2, 3): "ms", (2, 4): "md", (3, 4): "sibs"}
GROUP_PHOTO_PREFIX = "P9"


def get_family(path):
    return path.split("/")[0]


def get_member_id(path):
    return int(path.split("/")[1].removeprefix("MID"))


def is_from_group_photo(path):
    return Path(path).name.startswith(GROUP_PHOTO_PREFIX)


def assert_labels_match_families(rows, first_column, last_column):
    for row in rows:
        is_same_family = get_family(row[first_column]) == get_family(row[last_column])
        assert is_same_family == (row["label"] == "1")


@pytest.fixture(scope="module")
def unbalanced_faces(synthetic_dataset, tmp_path_factory):
    """The validation families, of which one has 200 additional images."""
    root = shutil.copytree(synthetic_dataset.val, tmp_path_factory.mktemp("unbalanced") / "faces")
    for index in range(200):
        (root / f"F0021/MID1/P8{index}_face0.jpg").touch()
    return root


@pytest.fixture(scope="module")
def group_photo_faces(synthetic_dataset, tmp_path_factory):
    """The validation families, with each member's first image renamed into one photo a family."""
    root = shutil.copytree(synthetic_dataset.val, tmp_path_factory.mktemp("group_photo") / "faces")
    for member_directory in root.glob("F*/MID*"):
        family_id = member_directory.parent.name.removeprefix("F")
        member_id = member_directory.name.removeprefix("MID")
        new_name = f"{GROUP_PHOTO_PREFIX}{family_id}_face{member_id}.jpg"
        min(member_directory.iterdir()).rename(member_directory / new_name)
    return root


@pytest.fixture(scope="module")
def paper_pairs(unbalanced_faces):
    output = unbalanced_faces.parent / "pairs.csv"
    kinbase.pairs(unbalanced_faces, output=output, count=6000)
    return read_csv(output)


@pytest.fixture(scope="module")
def kin_pairs(group_photo_faces):
    output = group_photo_faces.parent / "kin.csv"
    kinbase.pairs(group_photo_faces, output=output, count=200, kin=True)
    return read_csv(output)


@pytest.fixture
def kin_search(cli, group_photo_faces):
    """The ID of each family's probe, and the gallery's rows."""
    cli.get_json("pairs", group_photo_faces, "-o", "search.csv", "--track", 3, "--kin")
    probe_ids = {row["fid"]: get_member_id(row["path"]) for row in read_csv("search-probes.csv")}
    return probe_ids, read_csv("search-gallery.csv")


def test_paper_pairs_are_balanced(paper_pairs):
    assert Counter(row["label"] for row in paper_pairs) == {"0": 3000, "1": 3000}


def test_paper_pairs_are_labeled_by_family(paper_pairs):
    assert_labels_match_families(paper_pairs, "p1", "p2")


def test_paper_pairs_never_pair_a_member_with_itself(paper_pairs):
    assert all(Path(row["p1"]).parent != Path(row["p2"]).parent for row in paper_pairs)


def test_paper_pairs_weight_families_equally(paper_pairs):
    anchor_counts = Counter(get_family(row["p1"]) for row in paper_pairs)
    assert all(380 < count < 620 for count in anchor_counts.values())


def test_same_seed_gives_the_same_pairs(cli, unbalanced_faces, paper_pairs):
    cli.get_stdout("pairs", unbalanced_faces, "-o", "pairs.csv", "--count", 6000)
    assert read_csv("pairs.csv") == paper_pairs


def test_another_seed_gives_other_pairs(cli, unbalanced_faces, paper_pairs):
    cli.get_json("pairs", unbalanced_faces, "-o", "pairs.csv", "--count", 6000, "--seed", 1)
    assert read_csv("pairs.csv") != paper_pairs


def test_kin_pairs_are_balanced_across_types_and_labels(kin_pairs):
    expected_counts = {
        (relation_type, label): 20
        for relation_type in TYPE_BY_MEMBER_IDS.values()
        for label in "01"
    }
    assert Counter((row["ptype"], row["label"]) for row in kin_pairs) == expected_counts


def test_kin_pairs_are_distinct(kin_pairs):
    assert len({(row["p1"], row["p2"]) for row in kin_pairs}) == 200


def test_kin_pairs_are_typed_by_their_members(kin_pairs):
    for row in kin_pairs:
        member_ids = (get_member_id(row["p1"]), get_member_id(row["p2"]))
        assert row["ptype"] == TYPE_BY_MEMBER_IDS[member_ids]


def test_kin_pairs_are_labeled_by_family(kin_pairs):
    assert_labels_match_families(kin_pairs, "p1", "p2")


def test_kin_pairs_come_from_two_photos(kin_pairs):
    for row in kin_pairs:
        if row["label"] == "1":
            assert not (is_from_group_photo(row["p1"]) and is_from_group_photo(row["p2"]))


def test_triplets_have_both_parents_and_are_typed_by_the_child(synthetic_dataset):
    rows = read_csv(synthetic_dataset.triplets)
    assert len(rows) == 80
    for row in rows:
        assert (get_member_id(row["father"]), get_member_id(row["mother"])) == (1, 2)
        assert row["ptype"] == {3: "fms", 4: "fmd"}[get_member_id(row["child"])]


def test_triplets_are_labeled_by_family(synthetic_dataset):
    assert_labels_match_families(read_csv(synthetic_dataset.triplets), "father", "child")


@pytest.mark.parametrize("flags", [[], ["--kin"], ["--track", "2"]])
def test_folds_are_equal_in_size_and_share_no_family(cli, synthetic_dataset, flags):
    options = ("-o", "folds.csv", "--folds", 3, "--count", 120, *flags)
    cli.get_json("pairs", synthetic_dataset.val, *options)
    rows = read_csv("folds.csv")
    assignments = {
        (get_family(cell), row["fold"]) for row in rows for cell in row.values() if "/" in cell
    }
    assert len(assignments) == len({family for family, _ in assignments}) == 12
    assert Counter(row["fold"] for row in rows) == {"1": 40, "2": 40, "3": 40}


def test_kin_search_has_one_probe_for_each_family(kin_search):
    probe_ids, _ = kin_search
    assert len(probe_ids) == 12


def test_kin_search_gallery_excludes_the_probe_and_its_spouse(kin_search):
    probe_ids, gallery = kin_search
    assert {1, 2} & set(probe_ids.values()), "no probe has a spouse"
    for row in gallery:
        member_ids = sorted([probe_ids[row["fid"]], get_member_id(row["path"])])
        assert tuple(member_ids) in TYPE_BY_MEMBER_IDS


def test_kin_search_gallery_excludes_photos_of_the_probe(kin_search):
    _, gallery = kin_search
    assert not any(is_from_group_photo(row["path"]) for row in gallery)


def test_output_cannot_replace_a_relation_matrix(cli, group_photo_faces):
    output = group_photo_faces / "F0021/mid.csv"
    message = cli.expect_error(OutputConflictError, "pairs", group_photo_faces, "-o", output)
    assert str(output) in message


def test_kin_pairs_require_relation_matrices(cli, synthetic_dataset):
    shutil.copytree(synthetic_dataset.val, "faces", ignore=shutil.ignore_patterns("mid.csv"))
    assert "mid.csv" in cli.expect_error(DatasetError, "pairs", "faces", "-o", "kin.csv", "--kin")
