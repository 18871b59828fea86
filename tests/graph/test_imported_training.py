"""A graph with rewritten operators trains, and survives a model directory and an export."""

import numpy as np
import pytest
import torch
from helpers import assert_same_direction, to_nchw
from onnx_helpers import CROPS, ModelWriter, generate_weights, run_onnx_runtime
from reference_networks import CENTERED_SCALING, assert_engines_match

import kinbase
from kinbase.backends.torch_network import GraphModule
from kinbase.graph.blocks import Block, find_blocks
from kinbase.graph.heads import append_channel_means
from kinbase.models.loading import load_model


def write_hybrid_model():
    """Write a fixed-batch model with normalisation, resizing, a class token and attention."""
    writer = ModelWriter()
    maps = writer.add("InstanceNormalization", "x", generate_weights(4), generate_weights(4) / 2)
    maps = writer.add("Sum", writer.add("Swish", maps), writer.add("Cos", maps), "x")
    maps = writer.add("Resize", writer.add("CumSum", maps, 2), "", [1, 1, 2.0, 1], mode="linear")
    maps = writer.add("Concat", generate_weights(1, 4, 1, 7), writer.add("Sin", maps), axis=2)
    maps = writer.add("Attention", maps, maps, maps, is_causal=1)
    writer.add("Gemm", writer.add("Flatten", maps), generate_weights(8, 252) / 16, transB=1)
    return writer.save(opset=24, batch_size=1)


def test_every_weight_gets_a_gradient():
    path = write_hybrid_model()
    module = GraphModule(load_model(path, CENTERED_SCALING).backbone.graph).train()
    [embeddings] = module(torch.from_numpy(to_nchw(CROPS, 127.5, 127.5)))
    embeddings.square().sum().backward()
    gradient_norms = [weight.grad.norm().item() for weight in module.parameters()]
    assert len(gradient_norms) == 4
    assert all(0 < norm < np.inf for norm in gradient_norms)


def test_model_directory_and_its_export_match_onnx_runtime(synthetic_dataset):
    path = write_hybrid_model()
    expected = run_onnx_runtime(path, to_nchw(CROPS, 127.5, 127.5))
    kinbase.calibrate(
        model=path,
        input_scaling=CENTERED_SCALING,
        faces=synthetic_dataset.val,
        pairs=synthetic_dataset.pairs,
        output="calibrated",
    )
    assert_engines_match("calibrated", CROPS, expected, input_scaling=None)
    kinbase.export("calibrated", output="exported.onnx")
    assert_same_direction(run_onnx_runtime("exported.onnx", to_nchw(CROPS)), expected)


def test_residual_sum_of_a_channels_last_branch_is_a_block():
    writer = ModelWriter()
    branch = writer.add("Conv", "x", generate_weights(4, 1, 1, 1), group=4)
    branch = writer.add("Transpose", branch, perm=[0, 2, 3, 1])
    branch = writer.add("MatMul", branch, generate_weights(4, 4))
    writer.add("Add", writer.add("Transpose", branch, perm=[0, 3, 1, 2]), "x", output="sum")
    graph = load_model(writer.save(), CENTERED_SCALING).backbone.graph
    assert find_blocks(graph) == [Block("sum", 4)]


def test_pooling_of_no_blocks_is_rejected():
    graph = load_model(ModelWriter().save(), CENTERED_SCALING).backbone.graph
    with pytest.raises(ValueError, match="`blocks` must not be empty"):
        append_channel_means(graph, [])
