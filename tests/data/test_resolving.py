"""Resolving a list's paths to image files."""

from pathlib import Path

import numpy as np
import pytest

from kinbase.data.trials.listings import open_listing
from kinbase.data.trials.reading import read_pairs
from kinbase.data.trials.resolving import resolve_paths, resolve_trials
from kinbase.errors import DatasetError


@pytest.fixture
def resolved_members(create_tree):
    """A resolved list of members, of whom MID1 has two images and MID9 has none."""
    root = create_tree(
        "nested/F0001/MID1/P1_face0.jpg",
        "nested/F0001/MID1/P5_face0.jpg",
        "nested/F0001/MID2/P2_face0.jpg",
        "nested/F0002/MID1/P3_face0.jpg",
    )
    Path("list.csv").write_text(
        "p1,p2,label\nF0001/MID1,F0001/MID2,1\nF0001/MID2,F0002/MID1,0\nF0001/MID1,F0001/MID9,1\n"
    )
    return resolve_trials(root, read_pairs("list.csv"))


def test_members_expand_to_all_image_combinations(resolved_members):
    last_trial = [
        resolved_members.image_paths[index] for index in resolved_members.image_indices[2]
    ]
    assert resolved_members.trial_list.labels.tolist() == [1, 1, 0]
    assert last_trial == ["nested/F0001/MID2/P2_face0.jpg", "nested/F0002/MID1/P3_face0.jpg"]


def test_members_without_images_are_counted(resolved_members):
    assert resolved_members.skipped_member_count == 1


@pytest.mark.parametrize(
    ("listed_prefix", "actual_prefix"),
    [
        ("Validation/val-faces/", ""),
        ("", "val/faces/"),
        ("old/", "new/"),
        ("/home/ann/val/", "val/"),
    ],
)
def test_extra_or_missing_leading_directories_are_corrected(
    create_tree, listed_prefix, actual_prefix
):
    images = ["F1/MID1/x.jpg", "F2/MID1/x.jpg"]
    root = create_tree(*(actual_prefix + image for image in images), "other/F1/MID1/x.jpg")
    expected = {listed_prefix + image: [actual_prefix + image] for image in images}
    assert resolve_paths(root, list(expected), "list.csv") == expected


def test_paths_that_fit_two_directories_are_rejected(create_tree):
    root = create_tree("a/F1/MID1/x.jpg", "b/F1/MID1/x.jpg")
    with pytest.raises(DatasetError, match="faces/a, faces/b"):
        resolve_paths(root, ["F1/MID1/x.jpg"], "list.csv")


def test_unchanged_embeddings_file_is_indexed_once():
    path = Path("embeddings.npz")
    np.savez(path, paths=["F1/MID1/x.jpg"], embeddings=np.ones((1, 2)))
    assert open_listing(path) is open_listing(path)


def test_rewritten_embeddings_file_is_indexed_again():
    path = Path("embeddings.npz")
    for image in ("F1/MID1/x.jpg", "F1/MID1/y.jpg"):
        np.savez(path, paths=[image], embeddings=np.ones((1, 2)))
        assert resolve_paths(path, ["F1/MID1"], "list.csv") == {"F1/MID1": [image]}
