"""Crops of 108×108 pixels, and the record of how faces were aligned."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kinbase
from kinbase.alignment.cropper import Cropper
from kinbase.alignment.provenance import describe_alignment
from kinbase.alignment.settings import Settings
from kinbase.detection.geometry import ARCFACE_TEMPLATE
from tests.helpers import write_csv
from tests.reference_mtcnn import write_constant_mtcnn


@pytest.fixture
def align_ramp():
    """A function that aligns a photo whose red and green are x and y, to a directory `crops`."""
    Path("photos").mkdir()
    y, x = np.indices((130, 130), np.uint8)
    Image.fromarray(np.dstack([x, y, x])).save("photos/a.png")
    header = ["path", *(f"{axis}{number}" for number in range(1, 6) for axis in "xy")]
    row = ["a.png", *(ARCFACE_TEMPLATE + 9).ravel()]
    write_csv("landmarks.csv", [dict(zip(header, row, strict=True))])
    return lambda size: kinbase.align("photos", "crops", landmarks="landmarks.csv", size=size)


def test_small_crop_shows_the_same_region(align_ramp):
    align_ramp(108)
    crop = np.array(Image.open("crops/a.png"))
    expected = 9 + (np.arange(108) + 0.5) * 112 / 108 - 0.5
    np.testing.assert_allclose(crop[50, :, 0], expected, atol=0.55)
    np.testing.assert_allclose(crop[:, 50, 1], expected, atol=0.55)


def test_another_size_rewrites_the_crops(align_ramp):
    align_ramp(108)
    assert align_ramp(112)["unchanged"] == 0
    assert Image.open("crops/a.png").size == (112, 112)


def test_small_crop_is_used_without_detection(align_ramp):
    align_ramp(108)
    [crop] = kinbase.crop("crops").crops  # no detector can be downloaded here
    np.testing.assert_allclose(crop[50, :, 0], 9 + np.arange(112), atol=1)


def test_alignment_of_crops_comes_from_their_manifest(align_ramp):
    detector = write_constant_mtcnn(Path("my-mtcnn"), conv4_1=[9, 0])
    kinbase.align("photos", "crops", detector=detector, size=108)
    methods = describe_alignment(Path("crops"), ["a.png"], Cropper(Settings()))
    assert methods == [{"detector": "my-mtcnn", "size": 108}]


def test_alignment_of_photos_is_that_of_the_settings(align_ramp):
    methods = describe_alignment(Path("photos"), ["a.png"], Cropper(Settings("mtcnn")))
    assert methods == [{"detector": "mtcnn", "size": 112}]


def test_given_landmarks_record_no_detector(align_ramp):
    align_ramp(112)
    methods = describe_alignment(Path("crops"), ["a.png"], Cropper(Settings()))
    assert methods == [{"detector": None, "size": 112}]


def test_trained_model_records_its_alignment(fine_tuned_model):
    provenance = json.loads((fine_tuned_model / "model.json").read_text())["provenance"]
    assert provenance["alignment"] == [{"detector": None, "size": 112}]


def test_calibrated_model_records_its_alignment(synthetic_dataset):
    metadata = json.loads((synthetic_dataset.model_directory / "model.json").read_text())
    assert metadata["provenance"]["alignment"] == [{"detector": None, "size": 112}]
