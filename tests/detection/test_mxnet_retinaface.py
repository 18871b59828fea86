"""An MXNet RetinaFace gives the results of MXNet 1.9.1 and of insightface 0.1.5."""

import importlib.util
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import to_nchw
from mxnet_helpers import MXNET_MARKS, mx, run_checkpoint, save_random_checkpoint
from skimage.data import astronaut

from kinbase.backends.compute import ComputeConfig
from kinbase.backends.runner import GraphProvider, open_runner
from kinbase.detection.loading import get_variant_loaders
from kinbase.graph.formats.mxnet_import import read_mxnet_checkpoint
from kinbase.graph.preprocessing import RAW_PIXELS
from kinbase.models.sources import resolve_model

pytestmark = MXNET_MARKS


def adjust_head_weight(name, weight):
    """Keep the boxes near their anchors, and make a minority of the anchors detect a face."""
    if "cls_score" in name and name.endswith("bias"):
        return np.array([0.4, 0.4, -0.4, -0.4])
    return weight * 0.2 if "_pred" in name else weight


@pytest.fixture(scope="module")
def checkpoint(published_models, tmp_path_factory):
    """The published ResNet-50 symbol with random weights."""
    symbol = mx.sym.load(str(published_models / "retinaface-r50-symbol.json"))
    images = np.stack([astronaut()[top : top + 128, 160:288] for top in (0, 50, 200, 350)])
    prefix = tmp_path_factory.mktemp("retinaface") / "R50"
    return save_random_checkpoint(symbol, prefix, to_nchw(images), adjust_head_weight)


@pytest.fixture(params=[(124, 108), (150, 203)], ids=str)
def image(request):
    height, width = request.param
    return np.ascontiguousarray(astronaut()[50 : 50 + height, 170 : 170 + width])


def test_output_maps_match_mxnet(checkpoint, image):
    graph = read_mxnet_checkpoint(*resolve_model(checkpoint, "detector").files, "detector")
    provider = GraphProvider(lambda: (graph, RAW_PIXELS), fixed_input_size=False)
    runner = open_runner(provider, ComputeConfig(precision="fp32", device="cpu"))
    expected_maps = run_checkpoint(checkpoint, to_nchw(image[None]))
    for actual, expected in zip(runner(image[None]), expected_maps, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Please import `csr_matrix`")  # from insightface's calls
def test_detections_match_insightface_on_every_engine(
    checkpoint, insightface_015, image, monkeypatch
):
    monkeypatch.setattr(np, "float", float, raising=False)  # a removed alias that 0.1.5 uses
    module_path = insightface_015 / "insightface/model_zoo/face_detection.py"
    spec = importlib.util.spec_from_file_location("face_detection", module_path)
    face_detection = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(face_detection)
    reference = face_detection.FaceDetector(f"{checkpoint}-0000.params", "net3")
    reference.prepare(-1, nms=0.4, fix_image_size=image.shape[:2])
    expected_boxes, expected_landmarks = reference.detect(image[..., ::-1], threshold=0.5)
    assert len(expected_boxes) > 5

    source = resolve_model(checkpoint, "detector")
    for engine in ("openvino", "torch", "mxnet"):
        [load_variant] = get_variant_loaders(source, ComputeConfig(engine)).values()
        [detections] = load_variant()(image[None])
        np.testing.assert_allclose(detections.scores, expected_boxes[:, 4], rtol=0, atol=1e-4)
        np.testing.assert_allclose(detections.landmarks, expected_landmarks, rtol=0, atol=0.1)


def test_torch_and_mxnet_align_within_a_tenth_of_a_pixel(cli, checkpoint):
    Path("raw").mkdir()
    cv2.imwrite("raw/a.png", astronaut()[60:156, 180:276])
    landmarks = {}
    for engine in ("torch", "mxnet"):
        result = cli.get_json("align", "raw", engine, "--detector", checkpoint, "--engine", engine)
        assert result["detected"] == 1
        manifest_lines = Path(engine, "manifest.jsonl").read_text().splitlines()
        landmarks[engine] = json.loads(manifest_lines[1])["landmarks"]
    np.testing.assert_allclose(landmarks["torch"], landmarks["mxnet"], rtol=0, atol=0.1)
