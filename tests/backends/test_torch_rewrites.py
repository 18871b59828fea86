"""The fused and the compiled form of a network, against the PyTorch module that it came from."""

import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import torch
import triton_checks
from helpers import ResidualUnit, build_narrow_iresnet, export_onnx, randomize_batch_norm
from torch import nn

from kinbase.backends import torch_conv_fusion, torch_runner
from kinbase.backends.torch_compilation import CompiledNetwork
from kinbase.backends.torch_conv_fusion import FUSED_OPERATORS, fuse_convolutions
from kinbase.backends.torch_device import DeviceContext, PixelNormalizer
from kinbase.backends.torch_fusion import EPILOGUE_OPERATORS, fuse_epilogues
from kinbase.backends.torch_network import GraphModule
from kinbase.backends.torch_training_fusion import FusedNetwork
from kinbase.graph import Graph
from kinbase.graph.batch_norm import optimize_for_inference
from kinbase.graph.formats.onnx_import import graph_from_onnx
from kinbase.graph.preprocessing import parse_input_scaling
from kinbase.models.loading import load_model

INPUTS = torch.randn(4, 3, 112, 112, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def reference():
    return randomize_batch_norm(build_narrow_iresnet(), INPUTS.numpy())


@pytest.fixture
def graph(reference, tmp_path):
    torch.save(reference.state_dict(), tmp_path / "iresnet.pth")
    return load_model(tmp_path / "iresnet.pth").backbone.graph


def test_fused_iresnet_equals_reference(graph, reference):
    fused = fuse_epilogues(optimize_for_inference(graph))
    assert not {"BatchNormalization", "PRelu", "Add"} & {node.op_type for node in fused.nodes}
    [actual] = GraphModule(fused, EPILOGUE_OPERATORS).eval()(INPUTS)
    torch.testing.assert_close(actual, reference(INPUTS), atol=1e-3, rtol=1e-3)


def test_fusion_keeps_outputs_and_order_of_activation_and_addition():
    graph = Graph("x")
    identity = np.eye(3, dtype=np.float32)[..., None, None]
    graph.add_node("Conv", "first", "x", identity, np.float32([1, 1, 1]))
    graph.add_node("Relu", "activated", "first")
    graph.add_node("Add", "sum", "activated", "x")
    graph.add_node("Conv", "second", "sum", identity, np.float32([-1, -1, -1]))
    graph.add_node("Relu", "last", "second")
    graph.output_names = ["second", "last"]
    second, last = GraphModule(fuse_epilogues(graph), EPILOGUE_OPERATORS)(INPUTS)
    expected = (INPUTS + 1).relu() + INPUTS - 1
    torch.testing.assert_close([second, last], [expected, expected.relu()])


@pytest.mark.parametrize(("stride", "fused_count"), [(1, 2), (2, 3)])
def test_residual_unit_becomes_only_fused_convolutions(stride, fused_count, tmp_path):
    torch.manual_seed(0)
    inputs = torch.randn(4, 3, 9, 12)
    stem = [nn.Conv2d(3, 64, 1), nn.BatchNorm2d(64), nn.ReLU()]
    network = nn.Sequential(*stem, ResidualUnit(64, 64, stride), nn.Flatten())
    network = randomize_batch_norm(network, inputs.numpy())
    graph, _ = graph_from_onnx(onnx.load(export_onnx(network, tmp_path / "a.onnx", (9, 12))), "a")
    fused = fuse_convolutions(fuse_epilogues(optimize_for_inference(graph)))
    operators = [node.op_type for node in fused.nodes]
    assert operators[:-1] == ["Conv", "Epilogue", *["FusedConv"] * fused_count]
    [actual] = GraphModule(fused, FUSED_OPERATORS).eval()(inputs)
    torch.testing.assert_close(actual, network(inputs), atol=1e-3, rtol=1e-3)


def test_runner_gives_half_precision_filters_to_fused_kernel(monkeypatch):
    filter_dtypes = []

    def record_dtype(device, dtype):
        filter_dtypes.append(dtype)
        return False  # so that PyTorch computes it

    monkeypatch.setattr(torch_runner, "can_fuse_epilogues", lambda *_: True)
    monkeypatch.setattr(torch_runner, "can_fuse_convolutions", lambda *_: True)
    monkeypatch.setattr(torch_conv_fusion, "can_fuse_convolutions", record_dtype)
    graph = Graph("x", output_names=["y"])
    graph.add_node("Conv", "y", "x", np.ones((64, 64, 1, 1), np.float32), np.ones(64, np.float32))
    context = DeviceContext(torch.device("cpu"), torch.bfloat16)
    with context.autocast():
        [outputs] = torch_runner._load_module(graph, context)(torch.ones(1, 64, 2, 2))
    assert filter_dtypes == [torch.bfloat16]
    assert (outputs == 65).all()


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
def test_fused_kernels_equal_pytorch_in_triton_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1"}  # is read when Triton is imported
    subprocess.run([sys.executable, triton_checks.__file__], env=environment, check=True)


def test_training_fusion_groups_every_activation_and_addition(graph, reference, monkeypatch):
    fused_operators = set()

    def record_group(self, nodes, values):
        fused_operators.add(tuple(node.op_type for node in nodes))
        return False  # the kernel needs a GPU, so each node runs by itself

    monkeypatch.setattr(FusedNetwork, "_try_fused_kernel", record_group)
    [actual] = FusedNetwork(GraphModule(graph).train())(INPUTS)
    torch.testing.assert_close(actual, reference.train()(INPUTS), atol=1e-3, rtol=1e-3)
    assert {("BatchNormalization", "PRelu"), ("BatchNormalization", "Add")} < fused_operators
    assert not {("PRelu",), ("Add",)} & fused_operators


def test_regions_run_eagerly_if_compiling_fails(graph, reference, monkeypatch, caplog):
    def raise_compiler_error(*arguments):
        raise torch._dynamo.exc.TorchDynamoException("Python.h is missing")

    monkeypatch.setattr(torch, "compile", lambda function, **options: raise_compiler_error)
    [actual] = CompiledNetwork(GraphModule(graph).train())(INPUTS)
    torch.testing.assert_close(actual, reference.train()(INPUTS), atol=1e-3, rtol=1e-3)
    assert caplog.text.count("Python.h is missing") == 1


def test_equal_regions_are_compiled_once(monkeypatch):
    compiled_graphs = []
    original_compile = torch.compile

    def record_graph(graph_module, example_inputs, **options):
        compiled_graphs.append(graph_module)
        return graph_module.forward

    graph = Graph("x", output_names=["x"])
    for index in range(3):
        filters = np.ones((3, 3, 1, 1), np.float32)
        graph.add_node("Conv", f"conv{index}", graph.output_names[0], filters)
        graph.output_names = [graph.add_node("Tanh", f"tanh{index}", f"conv{index}")]
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: original_compile(function, backend=record_graph)
    )
    with torch.no_grad():
        CompiledNetwork(GraphModule(graph))(INPUTS)
    assert len(compiled_graphs) == 1


@pytest.mark.parametrize("scaling", ["rgb,0,1", "bgr,127.5,128", "bgr,104,117,123,57,58,59"])
def test_pixel_normalizer_equals_preprocessing(scaling):
    preprocessing = parse_input_scaling(scaling)
    actual = PixelNormalizer(preprocessing, INPUTS.device)(INPUTS)
    assert actual.equal(preprocessing.normalize_pixels(INPUTS))
