"""Input scaling, and the variants of an immutable model."""

from dataclasses import FrozenInstanceError
from pathlib import Path

import pytest
from helpers import export_onnx
from torch import nn

from kinbase.embedding.collapse import CollapsedEmbeddingsError
from kinbase.errors import ArgumentError, InputScalingError, ModelError
from kinbase.models.loading import load_model, load_models


def build_linear_network():
    return nn.Sequential(nn.Conv2d(3, 2, 16, 16), nn.Flatten())


@pytest.fixture
def unscaled_network():
    """An ONNX file from which no input scaling can be inferred."""
    return export_onnx(build_linear_network(), "unscaled.onnx")


def test_unknown_input_scaling_is_rejected(cli, embed_command, unscaled_network):
    message = cli.expect_error(InputScalingError, *embed_command, "--model", unscaled_network)
    assert "--input-scaling" in message
    assert not Path("output.npz").exists()


def test_malformed_input_scaling_is_rejected(cli, embed_command, synthetic_dataset):
    arguments = ("--model", synthetic_dataset.network, "--input-scaling", "rgb")
    assert "ORDER,MEAN,STD" in cli.expect_error(InputScalingError, *embed_command, *arguments)
    assert not Path("output.npz").exists()


def test_input_scaling_that_collapses_embeddings_is_rejected(cli, embed_command, unscaled_network):
    arguments = ("--model", unscaled_network, "--input-scaling", "rgb,0,999999")
    message = cli.expect_error(CollapsedEmbeddingsError, *embed_command, *arguments)
    assert unscaled_network in message
    assert not Path("output.npz").exists()


def test_infinite_embeddings_are_rejected(cli, embed_command):
    network = build_linear_network()
    network[0].bias.data[0] = float("inf")
    arguments = ("--model", export_onnx(network, "infinite.onnx"), "--input-scaling", "rgb,0,1")
    assert "finite" in cli.expect_error(ModelError, *embed_command, *arguments)
    assert not Path("output.npz").exists()


def test_single_input_scaling_applies_to_model_that_needs_it(synthetic_dataset, unscaled_network):
    sources = [synthetic_dataset.model_directory, synthetic_dataset.network, unscaled_network]
    models = load_models(sources, "bgr,1,2")
    assert [model.explicit_scaling is not None for model in models] == [False, False, True]
    assert str(models[2].preprocessing) == "bgr,1,2"


def test_empty_model_list_is_rejected():
    with pytest.raises(ArgumentError, match="`model`"):
        load_models([])


def test_registry_model_has_cache_key_without_download():
    assert load_model("sface").cache_key != load_model("arcface-r100").cache_key


def test_model_is_immutable(synthetic_dataset):
    with pytest.raises(FrozenInstanceError):
        load_model(synthetic_dataset.network).name = "other"


def test_variant_shares_graph_and_leaves_original_unchanged(synthetic_dataset):
    model = load_model(synthetic_dataset.network)
    ranges = {"input": (0.0, 1.0)}
    variant = model.replace_int8_ranges(ranges)
    assert variant.backbone.int8_ranges == ranges
    assert model.backbone.int8_ranges is None
    assert variant.backbone.graph is model.backbone.graph
