"""A masked face gets no verdict, whether or not the network's embeddings reveal the mask."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kinbase
from kinbase.calibration.occlusion import OcclusionDetector
from kinbase.embedding.results import FaceCropReader
from kinbase.models.loading import load_model

MASK_COLORS = {"white": (235, 235, 235), "black": (25, 25, 25), "green": (90, 190, 160)}


def add_mask(crop, color):
    """Return `crop` with a rectangular mask, a shape that calibration does not draw."""
    masked_crop = crop.copy()
    masked_crop[62:, 18:94] = color
    return masked_crop


@pytest.fixture(scope="module")
def crops(synthetic_dataset):
    """Crops of families that the calibration did not include."""
    return kinbase.crop(synthetic_dataset.train).crops


@pytest.fixture(scope="module")
def detector(synthetic_dataset):
    return load_model(synthetic_dataset.model_directory).calibrator.mask_detector


@pytest.fixture
def model(synthetic_dataset, monkeypatch):
    """A calibrated model whose embeddings reveal no occlusion."""
    monkeypatch.setattr(
        OcclusionDetector, "detect", lambda _, embeddings: np.zeros(len(embeddings), bool)
    )
    return kinbase.load(synthetic_dataset.model_directory, aligned=True)


@pytest.mark.parametrize("color", MASK_COLORS)
def test_masks_are_detected(crops, detector, color):
    assert np.mean([detector.detect(add_mask(crop, MASK_COLORS[color])) for crop in crops]) > 0.9


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda crop: crop, id="original"),
        pytest.param(lambda crop: 0.4 * crop, id="dark"),
        pytest.param(lambda crop: crop.mean(2, keepdims=True) * (1, 1, 1), id="greyscale"),
        pytest.param(lambda crop: crop.mean(2, keepdims=True) * (1, 0.85, 0.6), id="sepia"),
    ],
)
def test_unmasked_faces_are_not_detected(crops, detector, convert):
    assert np.mean([detector.detect(convert(crop).astype(np.uint8)) for crop in crops]) < 0.03


def test_verify_gives_no_verdict_for_masked_face(crops, model):
    assert model.verify(crops[0], crops[-1])["verdict"] is not None
    result = model.verify(add_mask(crops[0], MASK_COLORS["white"]), crops[-1])
    assert (result["verdict"], result["likelihood_ratio"]) == (None, None)
    assert "covered" in result["note"]


def test_second_search_finds_masked_match_without_reading_crops(crops, model, monkeypatch):
    Path("gallery").mkdir()
    Image.fromarray(crops[-1]).save("gallery/unmasked.png")
    Image.fromarray(add_mask(crops[-9], MASK_COLORS["white"])).save("gallery/masked.png")
    model.search(crops[0], "gallery")
    monkeypatch.setattr(FaceCropReader, "read_crop", lambda *_: pytest.fail("a crop was read"))
    matches = model.search(crops[0], "gallery")["matches"]
    assert [match["path"] for match in matches if match["defect"]] == ["masked.png"]
