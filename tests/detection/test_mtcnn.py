"""MTCNN: its networks against PyTorch, and its cascade against values worked by hand."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from kinbase.backends.compute import ComputeConfig
from kinbase.backends.runner import GraphProvider, open_runner
from kinbase.detection import mtcnn
from kinbase.detection.face_search import find_faces
from kinbase.detection.integral_images import IntegralImages
from kinbase.detection.loading import get_variant_loaders
from kinbase.detection.multiscale import MultiScaleDetector
from kinbase.errors import ModelNotFoundError, UnsupportedModelError
from kinbase.graph.formats.state_dicts import read_state_dict
from kinbase.io.decoding import DecodedImage
from kinbase.models.loading import load_model
from kinbase.models.sources import resolve_model
from tests.reference_mtcnn import create_stage_weights, run_stage, write_constant_mtcnn

# At the only scale, 0.6, this becomes 13×13 pixels, which have 2×2 windows.
SMALLEST_IMAGE = np.zeros((1, 21, 21, 3), np.uint8)


def load_unchecked(path):
    [load] = get_variant_loaders(resolve_model(path, "detector"), ComputeConfig()).values()
    return load()


def generate_images(*shape):
    return np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)


def resize_by_area(images, *size):
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2).float()
    return F.interpolate(pixels, size, mode="area").permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize("engine", ["openvino", "torch"])
@pytest.mark.parametrize(
    ("stage", "size"), [("pnet", (17, 30)), ("rnet", (24, 24)), ("onet", (48, 48))]
)
def test_stage_matches_pytorch_on_fractional_pixels(stage, size, engine):
    state = create_stage_weights(stage)
    torch.save(state, "stage.pt")
    graph, architecture = read_state_dict(Path("stage.pt"), "detector")
    provider = GraphProvider(lambda: (graph, architecture.input_scaling), fixed_input_size=False)
    runner = open_runner(provider, ComputeConfig(engine, "cpu", "fp32"))
    pixels = generate_images(2, *size) * np.float32(0.9)
    for actual, expected in zip(runner(pixels), run_stage(stage, state, pixels), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_resized_rows_match_pytorch():
    images = generate_images(2, 37, 50)
    actual = IntegralImages(images).resize_images(31, 23, slice(4, 20))
    np.testing.assert_allclose(actual, resize_by_area(images, 23, 31)[:, 4:20], atol=1e-4)


@pytest.mark.parametrize("side", [8, 48])
def test_resized_region_matches_pytorch(side):
    images = generate_images(2, 37, 50)
    [actual] = IntegralImages(images).resize_regions(
        np.array([1]), np.array([[5, 3]]), np.array([[50, 22]]), side
    )
    [expected] = resize_by_area(images[1:, 3:22, 5:50], side, side)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_resizing_is_exact_after_the_sums_overflow():
    integrals = IntegralImages(np.full((1, 3000, 3000, 3), 255, np.uint8))
    assert (integrals.resize_images(12, 12, slice(None)) == 255).all()


def test_cascade_regresses_and_squares_boxes():
    directory = write_constant_mtcnn(
        Path("mtcnn"),
        conv4_2=[0, 0, 1, 0],
        dense5_2=[0.5, 0, 0, 0],
        dense6_2=[0, 0.1, 0, 0],
        dense6_3=[0, 1, 0.5, 0, 1, 0, 0, 0.5, 1, 1],
    )
    # The first window is (1, 1, 20, 20). It overlaps its two neighbours by 17/22, and suppresses
    # them. The last, (5, 5, 23, 23), would survive, so the image is too narrow to have it.
    [detections] = load_unchecked(directory)(SMALLEST_IMAGE[:, :, :20])
    # P-Net: (1, 1, 39, 20), squared to (1, -8.5, 39, 29.5).
    # R-Net: (20.5, -8.5, 39, 29.5), squared to (10.75, -8.5, 48.75, 29.5), 39 pixels a side.
    np.testing.assert_allclose(detections.boxes, [[10.75, -4.6, 48.75, 29.5]], atol=1e-4)
    expected = [[9.75, -9.5], [48.75, -9.5], [29.25, 10], [9.75, 29.5], [48.75, 29.5]]
    np.testing.assert_allclose(detections.landmarks, [expected], atol=1e-4)
    assert detections.scores == pytest.approx([1 / (1 + np.exp(-3))])


@pytest.mark.parametrize(
    ("layer", "threshold"), [("conv4_1", 0.6), ("dense5_1", 0.7), ("dense6_1", 0.7)]
)
@pytest.mark.parametrize("margin", [-0.01, 0.01])
def test_each_stage_applies_its_threshold(layer, threshold, margin):
    logits = np.log([1 - threshold - margin, threshold + margin]).tolist()
    directory = write_constant_mtcnn(Path("mtcnn"), **{layer: logits})
    [detections] = load_unchecked(directory)(SMALLEST_IMAGE)
    assert bool(len(detections.scores)) == (margin > 0)


def test_image_below_the_smallest_face_has_no_detections():
    detector = load_unchecked(write_constant_mtcnn(Path("mtcnn")))
    [detections] = detector(SMALLEST_IMAGE[:, :19])
    assert detections.landmarks.shape == (0, 5, 2)


def test_box_outside_the_image_is_dropped():
    detector = load_unchecked(write_constant_mtcnn(Path("mtcnn"), conv4_2=[2, 0, 2, 0]))
    [detections] = detector(SMALLEST_IMAGE)
    assert not len(detections.scores)


@pytest.fixture
def seeded_detector():
    """A detector whose P-Net and O-Net respond to the pixels."""
    directory = write_constant_mtcnn(Path("mtcnn"))
    for stage, key in (("pnet", "conv4_1"), ("onet", "dense6_1")):
        state = create_stage_weights(stage)
        state[f"{key}.bias"] = torch.tensor([0, 0.5 if stage == "pnet" else 2])
        torch.save(state, directory / f"{stage}.pt")
    return load_unchecked(directory)


def test_strips_and_batches_do_not_change_the_faces(seeded_detector, monkeypatch):
    images = generate_images(2, 60, 41)
    expected = [seeded_detector(image[None])[0] for image in images]
    monkeypatch.setattr(mtcnn, "_MAX_STRIP_PIXELS", 100)
    monkeypatch.setattr(mtcnn, "_PATCHES_PER_BATCH", 3)
    for actual, alone in zip(seeded_detector(images), expected, strict=True):
        assert len(alone.scores) > 1
        np.testing.assert_allclose(actual.landmarks, alone.landmarks, atol=1e-3)


def test_face_search_keeps_the_faces_of_the_whole_image(seeded_detector):
    [image] = generate_images(1, 24, 700)
    [expected] = seeded_detector(image[None])
    [faces] = find_faces(MultiScaleDetector(seeded_detector), [DecodedImage(image)], True)
    left_to_right = expected.boxes[:, 0].argsort()
    np.testing.assert_allclose(
        [face.landmarks for face in faces], expected.landmarks[left_to_right]
    )


def test_missing_stage_is_named():
    directory = write_constant_mtcnn(Path("mtcnn"))
    (directory / "rnet.pt").unlink()
    with pytest.raises(ModelNotFoundError, match=r"rnet\.pt is missing: MTCNN is a directory"):
        load_unchecked(directory)


def test_file_of_another_stage_is_refused():
    directory = write_constant_mtcnn(Path("mtcnn"))
    torch.save(create_stage_weights("rnet"), directory / "onet.pt")
    with pytest.raises(UnsupportedModelError, match=r"onet\.pt is not MTCNN's 48×48 stage"):
        load_unchecked(directory)


def test_renamed_stage_is_refused():
    torch.save(create_stage_weights("pnet"), "detector.pth")
    loaders = get_variant_loaders(resolve_model("detector.pth", "detector"), ComputeConfig())
    with pytest.raises(UnsupportedModelError, match="one stage of MTCNN"):
        next(iter(loaders.values()))()


def test_mtcnn_is_refused_as_an_embedder():
    directory = write_constant_mtcnn(Path("mtcnn"))
    with pytest.raises(UnsupportedModelError, match="is a face detector"):
        _ = load_model(directory / "pnet.pt").backbone
