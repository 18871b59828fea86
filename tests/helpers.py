"""Reference networks and utilities that tests share, implemented independently of kinbase."""

import csv
import shutil
import subprocess
import warnings
from collections import OrderedDict
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch import nn

# Model-labelled on scikit-image's astronaut photo: the eyes, the nose tip and the mouth corners.
ASTRONAUT_LANDMARKS = np.array([[204, 101], [246, 104], [224, 127], [202, 141], [244, 143]])

_DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def read_csv(path):
    """Return the rows of a CSV file as dicts."""
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_csv(path, rows):
    """Write dicts as a CSV file, with the first one's keys as the header."""
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def assert_latex_table_compiles():
    """Compile `table.tex` in the working directory, or skip the test without LaTeX's booktabs."""
    has_latex = shutil.which("pdflatex") and shutil.which("kpsewhich")
    if not has_latex or subprocess.run(["kpsewhich", "booktabs.sty"]).returncode:
        pytest.skip("LaTeX with booktabs is not installed")
    preamble = r"\documentclass{article}\usepackage{booktabs}"
    Path("paper.tex").write_text(preamble + r"\begin{document}\input{table}\end{document}")
    command = ["pdflatex", "-halt-on-error", "paper"]
    completed_process = subprocess.run(command, capture_output=True, text=True)
    assert completed_process.returncode == 0, completed_process.stdout


def read_doc_example(page, file_name):
    """Return the Python block of `docs/{page}` whose first line is the comment `# {file_name}`."""
    text = (_DOCS_DIRECTORY / page).read_text(encoding="utf-8")
    return text.split(f"```python\n# {file_name}\n")[1].split("```")[0]


def load_crops(directory, count):
    """Return `count` evenly spaced JPEG files below `directory`, as an (N, H, W, 3) RGB array."""
    paths = sorted(directory.rglob("*.jpg"))
    sampled_paths = paths[:: len(paths) // count][:count]
    return np.stack([cv2.imread(str(path))[..., ::-1] for path in sampled_paths])


def embed_crops(model, crops, input_scaling=None, precision="fp32", engine="auto"):
    """Return kinbase's embeddings of aligned crops, computed on the CPU without a cache."""
    from kinbase.alignment.settings import Settings
    from kinbase.embedding.encoder import CropEncoder
    from kinbase.models.loading import load_model

    backbone = load_model(model, input_scaling).backbone
    settings = Settings(precision=precision, device="cpu", engine=engine)
    return CropEncoder(backbone, settings).encode(crops)


def l2_normalize(vectors):
    """Scale `vectors` to unit length along the last axis."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def assert_same_direction(actual, expected, tolerance=1e-4):
    """Assert that two batches of embeddings are equal after L2 normalisation."""
    actual = l2_normalize(actual)
    expected = l2_normalize(expected)
    assert np.abs(actual - expected).max() < tolerance
    # Otherwise a network that ignores its input would pass.
    assert np.abs(expected[0] - expected[1]).max() > 100 * tolerance


def to_nchw(crops, mean=0.0, std=1.0):
    """Return (N, H, W, 3) crops as normalised (N, 3, H, W) floats."""
    return (np.ascontiguousarray(crops.transpose(0, 3, 1, 2), np.float32) - mean) / std


def randomize_batch_norm(network, inputs):
    """Give each BatchNorm and PReLU seeded weights, and each BatchNorm the statistics of `inputs`.

    Returns:
        `network`, in evaluation mode and without gradients.
    """
    torch.manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, nn.PReLU):
            layer.weight.data.uniform_(0.1, 0.4)
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1.0
            if layer.affine:
                layer.weight.data.uniform_(0.5, 1.5)
                layer.bias.data.normal_(0, 0.1)
    with torch.no_grad():
        network.train()(torch.from_numpy(inputs))
    return network.eval().requires_grad_(False)


def export_onnx(network, path, size=(112, 112), opset=11):
    """Export `network` for a batch size of 1 with the TorchScript exporter, and return `path`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network, torch.zeros(1, 3, *size), path, opset_version=opset, dynamo=False
        )
    return path


def build_residual_layers(in_channels, out_channels, stride):
    """Return the layers of an IResNet unit's residual branch."""
    return [
        nn.BatchNorm2d(in_channels),
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.PReLU(out_channels),
        nn.Conv2d(out_channels, out_channels, 3, stride, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
    ]


def build_projection_shortcut(in_channels, out_channels):
    """Return the shortcut of a residual unit with a stride of 2."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 1, stride=2, bias=False), nn.BatchNorm2d(out_channels)
    )


class ResidualUnit(nn.Module):
    """An IResNet unit with arcface_torch's state dict keys."""

    LAYER_NAMES = ("bn1", "conv1", "bn2", "prelu", "conv2", "bn3")

    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        layers = build_residual_layers(in_channels, out_channels, stride)
        for name, layer in zip(self.LAYER_NAMES, layers, strict=True):
            self.add_module(name, layer)
        self.downsample = (
            build_projection_shortcut(in_channels, out_channels) if stride == 2 else nn.Identity()
        )

    def forward(self, inputs):
        residual = inputs
        for name in self.LAYER_NAMES:
            residual = getattr(self, name)(residual)
        return residual + self.downsample(inputs)


def build_narrow_iresnet():
    """Return a seeded IResNet with few channels and arcface_torch's state dict keys."""
    torch.manual_seed(0)
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 4, 3, padding=1, bias=False), bn1=nn.BatchNorm2d(4), prelu=nn.PReLU(4)
    )
    for stage, (in_channels, out_channels) in enumerate([(4, 4), (4, 8), (8, 128), (128, 16)], 1):
        layers[f"layer{stage}"] = nn.Sequential(
            ResidualUnit(in_channels, out_channels, stride=2),
            ResidualUnit(out_channels, out_channels, stride=1),
        )
    layers.update(
        bn2=nn.BatchNorm2d(16),
        flatten=nn.Flatten(),
        fc=nn.Linear(16 * 7 * 7, 32),
        features=nn.BatchNorm1d(32),
    )
    return nn.Sequential(layers)
