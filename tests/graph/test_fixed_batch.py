"""A model that was exported for one batch size gives the same embeddings for any other."""

import warnings

import pytest
import torch
from helpers import embed_crops
from onnx_helpers import CROPS, ModelWriter, assert_matches_onnx_runtime, generate_weights
from reference_networks import CENTERED_SCALING, assert_engines_match, run_module
from torch import nn

from kinbase.errors import UnsupportedModelError
from kinbase.graph.blocks import find_blocks
from kinbase.models.loading import load_model


class EncoderNetwork(nn.Module):
    """Runs PyTorch's own transformer layer on patches and a class token."""

    def __init__(self, batch_first=True):
        super().__init__()
        torch.manual_seed(0)
        self.batch_first = batch_first
        self.patch_embedding = nn.Conv2d(3, 8, 28, stride=28)
        self.class_token = nn.Parameter(torch.randn(1, 1, 8))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)

    def forward(self, images):
        patches = self.patch_embedding(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_token.expand(patches.shape[0], -1, -1), patches], 1)
        if self.batch_first:
            return self.encoder(tokens)[:, 0]
        return self.encoder(tokens.transpose(0, 1))[0]


def export_module(network, sample, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(network.eval(), (sample,), "fixed.onnx", verbose=False, **options)
    return "fixed.onnx"


@pytest.mark.parametrize(
    ("batch_size", "batch_first", "dynamo"),
    [(1, True, True), (1, True, False), (1, False, False), (2, True, False), (4, False, False)],
)
def test_transformer_encoder_layer_matches_module(batch_size, batch_first, dynamo):
    network = EncoderNetwork(batch_first)
    path = export_module(network, torch.zeros(batch_size, 3, 112, 112), dynamo=dynamo)
    assert_engines_match(path, CROPS, run_module(network, CROPS))


@pytest.mark.parametrize("batch_size", [1, 2])
def test_export_from_channels_last_sample_matches_module(batch_size):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 56, 56), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    sample = torch.zeros(batch_size, 112, 112, 3).permute(0, 3, 1, 2)
    sample = sample.clone(memory_format=torch.channels_last)
    assert_engines_match(export_module(network, sample), CROPS, run_module(network, CROPS))


@pytest.mark.parametrize("batch_size", [1, 2])
def test_sequence_first_values_are_not_blocks(batch_size):
    sample = torch.zeros(batch_size, 3, 112, 112)
    path = export_module(EncoderNetwork(batch_first=False), sample, dynamo=False)
    assert find_blocks(load_model(path, CENTERED_SCALING).backbone.graph) == []


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Add", [generate_weights(4, 1, 7)], {}),
        ("Add", [generate_weights(2, 1, 1, 1)], {}),
        ("Concat", [generate_weights(2, 4, 7)], {"axis": 0}),
        ("Concat", [generate_weights(4, 4, 1)], {"axis": 2}),
        ("CumSum", [0], {}),
        ("Einsum", ["maps"], {"equation": "chw,dhw->cd"}),
        ("Expand", [[2, 1, 1, 1]], {}),
        ("Flatten", [], {"axis": 0}),
        ("Gather", [[3, 1]], {}),
        ("LayerNormalization", [generate_weights(4, 4, 7)], {"axis": 0}),
        ("MatMul", [generate_weights(4, 7, 2)], {}),
        ("MatMul", [generate_weights(7)], {}),
        ("Pad", [[1, 0, 0, 2, 0, 1]], {}),
        ("ReduceMax", [], {"keepdims": 0}),
        ("Slice", [[1], [3]], {}),
        ("Softmax", [], {"axis": 0}),
        ("Tile", [[2, 1, 1]], {}),
        ("Transpose", [], {}),
    ],
)
def test_operator_on_first_axis_of_one_image_matches_onnx_runtime(op_type, inputs, attributes):
    writer = ModelWriter()
    maps = writer.add("Squeeze", "x", output="maps")
    writer.add(op_type, maps, *inputs, **attributes)
    assert_matches_onnx_runtime(writer.save(batch_size=1))


@pytest.mark.parametrize("batch_size", [1, 4])
def test_attention_operator_matches_onnx_runtime(batch_size):
    writer = ModelWriter()
    writer.add("Attention", "x", "x", "x", is_causal=1)
    assert_matches_onnx_runtime(writer.save(opset=23, batch_size=batch_size))


def test_batch_size_that_equals_other_dimensions_is_told_from_them():
    writer = ModelWriter()
    channels_first = writer.add("Transpose", "x", perm=[1, 0, 2, 3])
    rows = writer.add("Reshape", channels_first, [16, 28])
    rows = writer.add("Add", rows, generate_weights(4, 28).repeat(4, axis=0))
    writer.add("Transpose", writer.add("Reshape", rows, [4, 4, 28]), perm=[1, 0, 2])
    assert_matches_onnx_runtime(writer.save(batch_size=4))


def test_batch_size_declared_dynamic_but_fixed_in_a_reshape():
    writer = ModelWriter()
    writer.add("Reshape", "x", [1, -1])
    assert_matches_onnx_runtime(writer.save())


def test_mean_over_the_batch_is_refused_by_name():
    writer = ModelWriter()
    writer.add("Sub", "x", writer.add("ReduceMean", "x", [0], output="mean"))
    with pytest.raises(UnsupportedModelError, match=r"mixes the images .* ReduceMean mean"):
        embed_crops(writer.save(batch_size=2), CROPS, CENTERED_SCALING)
