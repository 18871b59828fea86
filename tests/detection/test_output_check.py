"""A detector gives true landmarks or is refused, whatever anchors its weights were trained with."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import ASTRONAUT_LANDMARKS
from PIL import Image
from skimage.data import astronaut

from kinbase.backends.compute import ComputeConfig
from kinbase.detection import loading, retinaface
from kinbase.detection.loading import get_variant_loaders, load_detector
from kinbase.detection.output_check import locates_reference_face
from kinbase.errors import UnsupportedModelError
from kinbase.graph.formats.torch_checkpoints import read_torch_checkpoint
from kinbase.models.sources import resolve_model

CPU = ComputeConfig(device="cpu")
REVERSED_LANDMARK_CHANNELS = np.arange(20).reshape(2, 5, 2)[:, ::-1].ravel()


def save_modified_detector(detector, key_part, modify):
    """Save a copy of `detector`, with `modify` applied to the weights of matching keys."""
    state_dict = read_torch_checkpoint(detector).read_arrays("")
    modified = {key: modify(value) for key, value in state_dict.items() if key_part in key}
    assert modified
    safetensors.numpy.save_file(state_dict | modified, "modified.safetensors")
    return resolve_model("modified.safetensors", "detector")


def assert_finds_astronaut(face_detector):
    [detections] = face_detector(astronaut()[None, :256])
    assert np.abs(detections.landmarks[0] - ASTRONAUT_LANDMARKS).max() < 6


@pytest.mark.parametrize("name", ["mobilenet0.25_Final.pth", "det_500m.onnx"])
def test_published_detector_passes_as_first_variant(published_models, name):
    loaders = get_variant_loaders(resolve_model(published_models / name, "detector"), CPU)
    assert locates_reference_face(next(iter(loaders.values()))())


def test_variant_is_chosen_by_output_and_not_by_order(detector, monkeypatch):
    monkeypatch.setattr(retinaface, "_PYTORCH_VARIANTS", retinaface._PYTORCH_VARIANTS[::-1])
    assert_finds_astronaut(load_detector(resolve_model(detector, "detector"), CPU, "key"))


def test_detector_with_other_anchors_and_activations_gives_true_landmarks(published_models):
    path = published_models / "detector-1mb" / "mobilenet0.25_Final.pth"
    if not path.exists():
        pytest.skip(f"{path} does not exist")
    assert_finds_astronaut(load_detector(resolve_model(path, "detector"), CPU))


@pytest.mark.parametrize(
    ("key_part", "modify"),
    [
        ("LandmarkHead", lambda weight: 3 * weight),
        ("LandmarkHead.1", lambda weight: weight / 2),
        ("LandmarkHead", lambda weight: weight[REVERSED_LANDMARK_CHANNELS]),
    ],
    ids=["smaller anchors", "larger anchors at one level", "reversed landmarks"],
)
def test_align_refuses_detector_with_wrong_landmarks(cli, detector, key_part, modify):
    save_modified_detector(detector, key_part, modify)
    Path("raw").mkdir()
    Image.fromarray(astronaut()).save("raw/a.jpg")
    command = ("align", "raw", "out", "--detector", "modified.safetensors")
    message = cli.expect_error(UnsupportedModelError, *command)
    assert "modified.safetensors gives wrong landmarks" in message
    assert not Path("out/a.jpg").exists()


def test_scrfd_with_wrong_landmarks_is_refused(published_models, monkeypatch):
    detect = loading.ScrfdDetector.__call__

    def detect_with_offset(self, images):
        return [replace(row, landmarks=1.2 * row.landmarks) for row in detect(self, images)]

    monkeypatch.setattr(loading.ScrfdDetector, "__call__", detect_with_offset)
    with pytest.raises(UnsupportedModelError, match="wrong landmarks"):
        load_detector(resolve_model(published_models / "det_500m.onnx", "detector"), CPU)


def test_detector_that_ignores_its_input_loads_with_warning(detector, monkeypatch):
    warnings = []
    monkeypatch.setattr(loading.logger, "warning", lambda message, *_: warnings.append(message))
    load_detector(save_modified_detector(detector, "ClassHead", np.zeros_like), CPU)
    assert ["from noise" in message for message in warnings] == [True]


def test_passed_check_is_not_repeated(detector, monkeypatch):
    source = resolve_model(detector, "detector")
    load_detector(source, CPU, "key", use_cache=True)
    monkeypatch.setattr(loading, "locates_reference_face", lambda _: pytest.fail("checked again"))
    assert_finds_astronaut(load_detector(source, CPU, "key", use_cache=True))
