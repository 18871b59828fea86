"""`verify` and `search` on aligned synthetic faces, against ONNX Runtime as the reference."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import l2_normalize, to_nchw
from PIL import Image

import kinbase
from kinbase.errors import ArgumentError, FileAccessError


@pytest.fixture
def people(synthetic_dataset):
    """The directories of two unrelated people."""
    return synthetic_dataset.val / "F0021/MID1", synthetic_dataset.val / "F0025/MID2"


def read_images(paths):
    return [np.array(Image.open(path)) for path in paths]


def compute_reference_cosines(network, first_paths, second_paths):
    session = onnxruntime.InferenceSession(network)
    first, second = (
        l2_normalize(session.run(None, {"data": to_nchw(np.stack(read_images(paths)))})[0])
        for paths in (first_paths, second_paths)
    )
    return first @ second.T


@pytest.fixture
def expected_score(synthetic_dataset, people):
    paths = [sorted(directory.iterdir()) for directory in people]
    mean_cosine = compute_reference_cosines(synthetic_dataset.network, *paths).mean()
    return pytest.approx(mean_cosine, abs=1e-4)


def test_verify_scores_directories_by_mean_cosine(cli, synthetic_dataset, people, expected_score):
    flags = ("--model", synthetic_dataset.model_directory, "--precision", "fp32")
    result = cli.get_json("verify", *people, *flags)
    assert result["score"] == expected_score
    assert result["photos"] == [2, 2]


@pytest.mark.parametrize("image_type", ["array", "pil"])
def test_verify_accepts_images_in_memory(synthetic_dataset, people, expected_score, image_type):
    first_paths, second_paths = (sorted(directory.iterdir()) for directory in people)
    if image_type == "array":
        first_images = read_images(first_paths)
    else:
        first_images = [Image.open(path).convert("RGBA") for path in first_paths]
    second_images = np.stack(read_images(second_paths))
    model = synthetic_dataset.model_directory
    result = kinbase.verify(first_images, second_images, model=model, precision="fp32")
    assert result["score"] == expected_score


def test_embed_names_image_in_memory_by_index(synthetic_dataset, people):
    image = Image.open(min(people[0].iterdir()))
    assert kinbase.embed(photos=image, model=synthetic_dataset.model_directory).paths == ["0"]


@pytest.mark.parametrize(
    ("photo", "error_class", "detail"),
    [
        ("absent.jpg", FileAccessError, "absent.jpg"),
        ([], ArgumentError, "empty"),
        (np.zeros((112, 112, 3)), ArgumentError, "float64"),
        (np.zeros((112, 112), np.uint8), ArgumentError, r"\(112, 112\)"),
        (b"bytes", ArgumentError, "bytes"),
    ],
)
def test_verify_rejects_invalid_photo(synthetic_dataset, people, photo, error_class, detail):
    with pytest.raises(error_class, match=detail):
        kinbase.verify(photo, people[0], model=synthetic_dataset.model_directory)


def test_calibrated_model_prints_verdict(cli, synthetic_dataset, people):
    output = cli.get_stdout("verify", *people, "--model", synthetic_dataset.model_directory)
    assert "Verdict:" in output
    assert "20% of unrelated" in output
    assert "no proof of kinship" in output


def test_uncalibrated_model_prints_score_without_verdict(cli, synthetic_dataset, people):
    output = cli.get_stdout("verify", *people, "--model", synthetic_dataset.network)
    assert "Score:" in output
    assert "No verdict" in output
    assert "no proof of kinship" in output


def test_verify_reports_same_person(cli, synthetic_dataset, people):
    flags = ("--model", synthetic_dataset.model_directory)
    assert "same person" in cli.get_stdout("verify", people[0], people[0], *flags)


@pytest.fixture
def gallery(synthetic_dataset):
    """Eight faces, one of which has markup and non-ASCII characters in its name."""
    directory = shutil.copytree(synthetic_dataset.val / "F0022", Path("gallery"))
    next(directory.rglob("*.jpg")).rename(directory / "<b>Zoë & 李.JPG")
    return directory


@pytest.fixture
def search_command(synthetic_dataset, people, gallery):
    flags = ("--model", synthetic_dataset.network, "--precision", "fp32")
    return ("search", people[0], gallery, *flags)


def test_search_ranks_by_mean_cosine(cli, synthetic_dataset, people, gallery, search_command):
    paths = sorted(gallery.rglob("*.jpg", case_sensitive=False))
    cosines = compute_reference_cosines(synthetic_dataset.network, people[0].iterdir(), paths)
    scores = cosines.mean(0)
    top_indices = (-scores).argsort()[:3]
    matches = cli.get_json(*search_command, "--top", 3)["matches"]
    assert [gallery / match["path"] for match in matches] == [paths[index] for index in top_indices]
    actual_scores = [match["score"] for match in matches]
    np.testing.assert_allclose(actual_scores, scores[top_indices], atol=1e-4)


def test_search_sheet_shows_all_faces_with_escaped_names(cli, search_command):
    assert "Searched 8 faces" in cli.get_stdout(*search_command, "--sheet", "sheet.html")
    page = Path("sheet.html").read_text(encoding="utf-8")
    assert page.count("<img") == 2 + 8
    assert "&lt;b&gt;Zoë &amp; 李" in page
