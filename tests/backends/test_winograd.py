"""Winograd's convolution in both engines, against PyTorch's direct convolution."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import export_onnx, load_crops, randomize_batch_norm, to_nchw
from torch import nn

from kinbase.backends import winograd
from kinbase.backends.compute import ComputeConfig
from kinbase.backends.openvino_winograd import rewrite_convolutions
from kinbase.backends.runner import GraphProvider, open_runner
from kinbase.backends.torch_network import GraphModule
from kinbase.backends.torch_spatial import apply_conv
from kinbase.graph import Graph
from kinbase.graph.preprocessing import Preprocessing

pytestmark = pytest.mark.skipif(
    platform.machine().lower() not in ("x86_64", "amd64"), reason="only x86-64 CPUs use Winograd"
)

EMBED_TWICE = """
import numpy as np, kinbase
from kinbase.backends.openvino_runner import OpenVinoRunner

def print_products(runner, images, run_network=OpenVinoRunner.__call__):
    operators = runner._network.model.get_runtime_model().get_ops()
    print(any(operator.rt_info["layerType"] == "MatMul" for operator in operators))
    return run_network(runner, images)

OpenVinoRunner.__call__ = print_products
options = dict(model="network.onnx", input_scaling="rgb,0,255", aligned=True, cache=False)
np.save("actual.npy", [kinbase.embed(np.load("crops.npy"), **options).embeddings for _ in "12"])
"""


@pytest.fixture(autouse=True)
def cpu_without_bf16(monkeypatch):
    monkeypatch.setattr(winograd, "cpu_supports_bf16", lambda: False)


def sample_weights(*shape):
    return (torch.randn(shape) / np.prod(shape[1:]) ** 0.5).numpy()


def assert_small_error(actual, expected):
    assert actual.shape == expected.shape
    assert abs(actual - expected).max() < 1e-4 * abs(expected).max()


def build_graph(channel_count=64, group=1, **attributes):
    """Return a stem and one 3×3 convolution, whose output is `conv`."""
    torch.manual_seed(0)
    graph = Graph("x", output_names=["conv"])
    graph.add_node("Conv", "stem", "x", sample_weights(channel_count, 3, 1, 1))
    filters = sample_weights(channel_count, channel_count // group, 3, 3)
    graph.add_node("Conv", "conv", "stem", filters, group=group, **{"pads": [1] * 4} | attributes)
    return graph


def open_openvino(graph, height, width):
    preprocessing = Preprocessing(height=height, width=width)
    provider = GraphProvider.from_graph(graph, preprocessing)
    return open_runner(provider, ComputeConfig("openvino", "cpu", "fp32"))


def assert_openvino_equals_float64(graph, height=14, width=14):
    runner = open_openvino(graph, height, width)
    assert runner._network.uses_winograd
    reference = GraphModule(graph).double().eval().requires_grad_(False)
    for image_count in (1, 5):
        images = np.random.default_rng(0).integers(256, size=(image_count, height, width, 3))
        expected_outputs = reference(torch.tensor(to_nchw(images)).double())
        for actual, expected in zip(runner(images.astype(np.uint8)), expected_outputs, strict=True):
            assert_small_error(actual, expected.numpy())


@pytest.mark.parametrize("size", [(14, 14), (13, 19), (28, 12)], ids=str)
def test_openvino_residual_units_equal_direct_convolution(size):
    graph = build_graph()
    statistics = np.abs(sample_weights(4, 64)) + 0.5
    graph.add_node("PRelu", "activated", "conv", sample_weights(64, 1, 1))
    graph.add_node("Add", "sum", "stem", "activated")
    graph.add_node("BatchNormalization", "normalized", "sum", *statistics)
    filters = sample_weights(80, 64, 3, 3)
    graph.add_node("Conv", "last", "normalized", filters, sample_weights(80), pads=[1] * 4)
    graph.output_names = ["last", "sum"]
    assert_openvino_equals_float64(graph, *size)


def test_openvino_wide_layer_equals_direct_convolution():
    assert_openvino_equals_float64(build_graph(channel_count=256))


@pytest.mark.parametrize("shape", [(), (1, 64, 1, 1), (64,), (14, 1), (64, 14, 64)], ids=str)
def test_openvino_constant_operand_keeps_its_broadcast_axes(shape):
    graph = build_graph()
    graph.output_names = [graph.add_node("Mul", "scaled", "conv", torch.randn(shape).numpy())]
    assert_openvino_equals_float64(graph, 14, 64)


def test_openvino_computed_constant_broadcasts_over_images():
    graph = build_graph()
    graph.add_node("Tanh", "offsets", sample_weights(1, 64, 14, 14))
    graph.output_names = [graph.add_node("Add", "shifted", "conv", "offsets")]
    assert_openvino_equals_float64(graph)


def test_openvino_gate_broadcasts_over_pixels():
    graph = build_graph()
    graph.add_node("GlobalAveragePool", "gate", "conv")
    graph.output_names = [graph.add_node("Mul", "gated", "conv", "gate")]
    assert_openvino_equals_float64(graph)


@pytest.mark.parametrize(
    ("options", "side"),
    [
        ({"group": 64}, 14),
        ({"channel_count": 32}, 14),
        ({"strides": [2, 2]}, 14),
        ({"dilations": [2, 2]}, 14),
        ({"pads": [0, 0, 2, 2]}, 14),
        ({}, 7),
        ({}, 8),
    ],
    ids=str,
)
def test_graph_without_suitable_layer_is_unchanged(options, side):
    graph = build_graph(**options)
    assert rewrite_convolutions(graph, side, side) is graph


def test_cpu_with_bf16_keeps_direct_convolution(monkeypatch):
    monkeypatch.setattr(winograd, "cpu_supports_bf16", lambda: True)
    assert not open_openvino(build_graph(), 14, 14)._network.uses_winograd
    weight = torch.zeros(64, 64, 3, 3, requires_grad=True)
    outputs = apply_conv(torch.zeros(4, 64, 14, 14), weight, pads=[1] * 4)
    assert "Winograd" not in outputs.grad_fn.name()


@pytest.mark.parametrize("instruction_set", ["AVX2", "SSE41"])
def test_capped_instruction_set_compiles_and_caches_winograd(instruction_set, synthetic_dataset):
    torch.manual_seed(0)
    crops = load_crops(synthetic_dataset.val, 4)
    pixels = to_nchw(crops, std=255)
    layers = [nn.Conv2d(3, 192, 8, 8), nn.PReLU(192), nn.Conv2d(192, 192, 3, padding=1)]
    network = nn.Sequential(*layers, nn.BatchNorm2d(192), nn.AvgPool2d(7), nn.Flatten())
    export_onnx(randomize_batch_norm(network, pixels), "network.onnx")
    np.save("crops.npy", crops)
    caps = dict.fromkeys(("OV_CPU_MAX_ISA", "ONEDNN_MAX_CPU_ISA"), instruction_set)
    environment = os.environ | caps | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, "-c", EMBED_TWICE], env=environment)
    assert output.split() == [b"True", b"True"]
    for actual in np.load("actual.npy"):
        assert_small_error(actual, network(torch.tensor(pixels)).numpy(force=True))


@pytest.mark.parametrize("shape", [(4, 64, 14, 14), (3, 64, 13, 19), (5, 64, 56, 56)], ids=str)
def test_torch_output_and_gradients_equal_direct_convolution(shape):
    torch.manual_seed(0)
    arguments = [torch.randn(size, requires_grad=True) for size in (shape, (72, 64, 3, 3), (72,))]
    outputs = apply_conv(*arguments, pads=[1] * 4)
    assert "Winograd" in outputs.grad_fn.name()
    expected_outputs = torch.conv2d(*arguments, padding=1)
    output_grad = torch.randn(outputs.shape)
    for actual, expected in zip(
        (outputs, *torch.autograd.grad(outputs, arguments, output_grad)),
        (expected_outputs, *torch.autograd.grad(expected_outputs, arguments, output_grad)),
        strict=True,
    ):
        assert_small_error(actual, expected)


def test_torch_autocast_keeps_direct_convolution():
    with torch.autocast("cpu", torch.bfloat16):
        outputs = apply_conv(torch.zeros(4, 64, 14, 14), torch.zeros(64, 64, 3, 3), pads=[1] * 4)
    assert outputs.dtype == torch.bfloat16
