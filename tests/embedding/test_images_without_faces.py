"""Images that have no face or cannot be read, from embedding through to each command's output."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import read_csv, write_csv
from PIL import Image

import kinbase
from kinbase.data.images.manifest import MANIFEST_FILE_NAME
from kinbase.errors import ImageError, NoFaceError

BLANK = np.full((112, 112, 3), 255, np.uint8)
NOISE = np.random.default_rng(0).integers(256, size=(112, 112, 3), dtype=np.uint8)


@pytest.fixture
def faces_root(synthetic_dataset):
    """A writable copy of the aligned validation faces."""
    return shutil.copytree(synthetic_dataset.val, Path("all/val"))


@pytest.fixture
def model_flags(synthetic_dataset):
    return ("--model", synthetic_dataset.model_directory)


@pytest.mark.parametrize("image", [BLANK, NOISE], ids=["blank", "noise"])
def test_verify_rejects_non_face_without_detector(synthetic_dataset, image):
    person = synthetic_dataset.val / "F0021/MID1"
    with pytest.raises(NoFaceError):
        kinbase.verify(image, person, model=synthetic_dataset.model_directory)


@pytest.fixture
def blank_row_mask(synthetic_dataset, faces_root):
    """Blank both images of the first pair, and return the mask of the rows that use either."""
    rows = read_csv(synthetic_dataset.pairs)
    blank_names = (rows[0]["p1"], rows[0]["p2"])
    for name, gray_level in zip(blank_names, (250, 240), strict=True):
        Image.fromarray(np.full_like(BLANK, gray_level)).save(faces_root / name)
    return np.array([row["p1"] in blank_names or row["p2"] in blank_names for row in rows])


@pytest.fixture
def pair_flags(synthetic_dataset, faces_root, model_flags):
    return ("--track", 1, *model_flags, "--faces", faces_root, "--pairs", synthetic_dataset.pairs)


def read_labels(path):
    return np.array([row["label"] == "1" for row in read_csv(path)])


@pytest.mark.parametrize("flags", [(), ("--pool",), ("--threshold", -1)])
def test_pair_without_face_is_kept_as_non_kin(cli, pair_flags, blank_row_mask, flags):
    result = cli.get_json("submit", *pair_flags, *flags, "-o", "out.csv", "--scores", "scores.csv")
    assert (result["missed_faces"], result["rows_without_face"]) == (2, blank_row_mask.sum())
    is_kin = read_labels("out.csv")
    assert is_kin.any()
    assert not is_kin[blank_row_mask].any()
    scores = np.array([float(row["score"]) for row in read_csv("scores.csv")])
    assert scores[blank_row_mask].max() < scores[~blank_row_mask].min()


@pytest.mark.parametrize("flags", [(), ("--pool",), ("--threshold", -1)])
def test_evaluate_agrees_with_submit_on_pairs_without_face(
    cli, synthetic_dataset, pair_flags, blank_row_mask, flags
):
    cli.get_json("submit", *pair_flags, *flags, "-o", "out.csv")
    expected = (read_labels("out.csv") == read_labels(synthetic_dataset.pairs)).mean()
    assert cli.get_json("evaluate", *pair_flags, *flags)["accuracy"] == pytest.approx(expected)


def test_member_score_ignores_images_without_face(cli, faces_root, model_flags):
    write_csv("pairs.csv", [{"p1": "F0021/MID1", "p2": "F0021/MID3"}])
    submit = ("submit", "--track", "kaggle", *model_flags, "--faces", faces_root)
    cli.get_json(*submit, "--pairs", "pairs.csv", "-o", "before.csv")
    Image.fromarray(BLANK).save(faces_root / "F0021/MID1/blank.jpg")
    result = cli.get_json(*submit, "--pairs", "pairs.csv", "-o", "after.csv")
    assert result["rows_without_face"] == 0
    assert read_csv("after.csv") == read_csv("before.csv")


@pytest.mark.parametrize("flags", [(), ("--rerank",)])
def test_gallery_image_without_face_ranks_last(
    cli, synthetic_dataset, faces_root, model_flags, flags
):
    probe_directory = faces_root / read_csv(synthetic_dataset.probes)[0]["path"]
    first_gallery_image = faces_root / read_csv(synthetic_dataset.gallery)[0]["path"]
    for path in (first_gallery_image, *probe_directory.iterdir()):
        Image.fromarray(BLANK).save(path)
    list_flags = ("--probes", synthetic_dataset.probes, "--gallery", synthetic_dataset.gallery)
    submit = ("submit", "--track", 3, *model_flags, *list_flags, "--faces", faces_root)
    assert cli.get_json(*submit, *flags, "-o", "out.csv")["rows_without_face"] == 2
    assert (np.loadtxt("out.csv", delimiter=",")[:, -1] == 0).all()


@pytest.fixture
def flagged_name(faces_root):
    """The name of a crop whose manifest record says that `align` found no face."""
    manifest = faces_root / MANIFEST_FILE_NAME
    manifest.write_text(manifest.read_text().replace('"given"', '"resized"', 1))
    return json.loads(manifest.read_text().splitlines()[1])["path"]


def test_verify_rejects_flagged_crop(cli, synthetic_dataset, faces_root, model_flags, flagged_name):
    people = (faces_root / flagged_name, synthetic_dataset.val / "F0025/MID2")
    assert flagged_name in cli.expect_error(NoFaceError, "verify", *people, *model_flags)


def test_search_skips_flagged_crop(cli, synthetic_dataset, model_flags, flagged_name):
    result = cli.get_json("search", synthetic_dataset.val / "F0025/MID2", "all", *model_flags)
    assert (result["faces"], result["no_face"]) == (95, [f"val/{flagged_name}"])


@pytest.fixture
def damaged_name(synthetic_dataset, faces_root):
    """The name of a listed image that is truncated. A broken link lies beside it."""
    name = read_csv(synthetic_dataset.pairs)[0]["p1"]
    (faces_root / name).write_bytes((faces_root / name).read_bytes()[:1500])
    (faces_root / "gone.jpg").symlink_to("nowhere")
    return name


def test_search_skips_damaged_images(cli, synthetic_dataset, faces_root, model_flags, damaged_name):
    result = cli.get_json("search", synthetic_dataset.val / damaged_name, faces_root, *model_flags)
    assert (result["faces"], result["damaged"]) == (95, [damaged_name, "gone.jpg"])


def test_verify_rejects_damaged_image(
    cli, synthetic_dataset, faces_root, model_flags, damaged_name
):
    images = (faces_root / damaged_name, synthetic_dataset.val / damaged_name)
    assert damaged_name in cli.expect_error(ImageError, "verify", *images, *model_flags)


def test_submit_rejects_damaged_image(cli, pair_flags, damaged_name):
    assert damaged_name in cli.expect_error(ImageError, "submit", *pair_flags)
