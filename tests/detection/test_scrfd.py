"""SCRFD files, with a stub network that has SCRFD's nine outputs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import export_onnx
from insightface.utils.face_align import arcface_dst
from PIL import Image
from skimage.data import astronaut

from kinbase.errors import UnsupportedModelError

LANDMARK_OFFSETS = torch.tensor((arcface_dst - 56).ravel() / 32)


class SingleFaceScrfd(torch.nn.Module):
    """Detects one face, in the stride-32 cell at (64, 64) of a 128×128 input."""

    def forward(self, images):
        zero = images.mean() * 0  # keeps the input in the exported graph
        scores = [torch.zeros(2 * (128 // stride) ** 2, 1) for stride in (8, 16, 32)]
        scores[2][2 * (2 * 4 + 2)] = 0.9
        boxes = [torch.ones(len(level), 4) for level in scores]
        landmarks = [LANDMARK_OFFSETS.repeat(len(level), 1) for level in scores]
        return tuple(output + zero for output in scores + boxes + landmarks)


@pytest.fixture(autouse=True)
def input_files(isolated_environment):
    export_onnx(SingleFaceScrfd(), "det.onnx", (128, 128))
    Path("raw").mkdir()
    Image.fromarray(astronaut()[:128, :128]).save("raw/a.png")


def test_scrfd_outputs_decode_to_expected_landmarks(cli):
    cli.get_json("align", "raw", "out", "--detector", "det.onnx")
    record = json.loads(Path("out/manifest.jsonl").read_text().splitlines()[1])
    assert np.abs(record["landmarks"] - (arcface_dst + 8)).max() < 0.02


def test_scrfd_is_rejected_as_embedding_model(cli):
    arguments = ("embed", "raw", "--aligned", "--model", "det.onnx", "-o", "e.npz")
    message = cli.expect_error(UnsupportedModelError, *arguments)
    assert "det.onnx" in message
    assert "--detector" in message
