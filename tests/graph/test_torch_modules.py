"""A PyTorch module as a model."""

import os

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    assert_same_direction,
    build_narrow_iresnet,
    embed_crops,
    load_crops,
    randomize_batch_norm,
    to_nchw,
)
from reference_networks import (
    CENTERED_SCALING,
    IMAGENET_MEAN,
    IMAGENET_SCALING,
    IMAGENET_STD,
    VisionTransformer,
    assert_engines_match,
    build_convnet,
    run_module,
)
from torch import nn
from torch.nn import functional as F

import kinbase
from kinbase.errors import UnsupportedModelError
from kinbase.graph.blocks import find_blocks
from kinbase.models.loading import load_model


@pytest.fixture(scope="module")
def crops(synthetic_dataset):
    return load_crops(synthetic_dataset.val, 5)


def trace_graph(network):
    return load_model(network, CENTERED_SCALING).backbone.graph


@pytest.mark.parametrize("build_network", [build_convnet, VisionTransformer])
def test_module_in_training_mode_is_embedded_without_changing_its_mode(build_network, crops):
    network = build_network()
    expected = run_module(network, crops, IMAGENET_MEAN, IMAGENET_STD)
    assert_engines_match(network.train(), crops, expected, IMAGENET_SCALING)
    assert network.training


@pytest.mark.parametrize("build_network", [build_convnet, VisionTransformer])
def test_embed_accepts_module_with_torchvision_scaling(build_network, crops):
    network = build_network()
    scaling = "RGB, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)"
    result = kinbase.embed(
        crops, model=network, input_scaling=scaling, aligned=True, precision="fp32"
    )
    expected = run_module(network, crops, IMAGENET_MEAN, IMAGENET_STD)
    assert_same_direction(result.embeddings, expected)


def test_compile_and_data_parallel_wrappers_are_removed(crops):
    network = build_convnet()
    wrapped_network = nn.DataParallel(torch.compile(network))
    actual = embed_crops(wrapped_network, crops, CENTERED_SCALING)
    assert_same_direction(actual, run_module(network, crops))


@pytest.fixture(scope="module")
def iresnet_graph(crops):
    return trace_graph(randomize_batch_norm(build_narrow_iresnet(), to_nchw(crops, 127.5, 127.5)))


def test_traced_graph_has_the_trainable_parameters_of_the_module(iresnet_graph):
    names = iresnet_graph.get_trainable_weight_names()
    actual_sizes = [iresnet_graph.weights[name].size for name in names]
    expected_sizes = [weight.numel() for weight in build_narrow_iresnet().parameters()]
    assert sorted(actual_sizes) == sorted(expected_sizes)


def test_stem_and_each_residual_unit_are_blocks(iresnet_graph):
    assert len(find_blocks(iresnet_graph)) == 9


def test_each_attention_and_mlp_layer_is_a_block():
    blocks = find_blocks(trace_graph(VisionTransformer()))
    assert [(block.channel_count, block.is_token_sequence) for block in blocks] == [(24, True)] * 6


class MaskedTransformer(VisionTransformer):
    """Every layer reads one attention mask, whose shape depends on the batch size."""

    def forward(self, images):
        tokens = self.patch_embedding(images).flatten(2).transpose(1, 2)
        mask = torch.ones(49, 49).tril().bool().expand(tokens.shape[0], 1, -1, -1)
        for layer in self.layers:
            heads = tokens.unsqueeze(1)
            attended = F.scaled_dot_product_attention(heads, heads, heads, mask).squeeze(1)
            tokens = tokens + layer.projection(attended)
        return tokens[:, -1]


def test_masked_attention_matches_module(crops):
    network = MaskedTransformer()
    assert_engines_match(network, crops, run_module(network, crops))


def test_shared_attention_mask_does_not_merge_blocks():
    assert len(find_blocks(trace_graph(MaskedTransformer()))) == 3


def test_equal_modules_have_equal_hashes():
    assert load_model(VisionTransformer()).sha256 == load_model(VisionTransformer()).sha256


def test_hash_depends_on_operator_attributes():
    networks = [nn.Sequential(nn.LeakyReLU(slope), nn.Flatten()) for slope in (0.1, 0.2)]
    assert load_model(networks[0]).sha256 != load_model(networks[1]).sha256


def test_changed_weights_invalidate_cached_embeddings(crops):
    network = build_convnet()
    options = {"model": network, "input_scaling": CENTERED_SCALING, "aligned": True}
    original_embeddings = kinbase.embed(crops, **options).embeddings
    network[4].weight.data *= 2
    assert not np.allclose(kinbase.embed(crops, **options).embeddings, original_embeddings)


def test_module_that_branches_on_batch_size_is_rejected(crops):
    class BranchingNetwork(nn.Module):
        def forward(self, images):
            return images.mean((2, 3)) * (2 if len(images) == 3 else 1)

    with pytest.raises(UnsupportedModelError, match="trace of BranchingNetwork"):
        embed_crops(BranchingNetwork(), crops, CENTERED_SCALING)


def build_network_for_224_pixels():
    return nn.Sequential(nn.Conv2d(3, 2, 56, stride=56), nn.Flatten(), nn.Linear(32, 8))


def test_error_for_wrong_image_size_names_input_size(crops):
    with pytest.raises(UnsupportedModelError, match="input_size"):
        embed_crops(build_network_for_224_pixels(), crops, CENTERED_SCALING)


def test_input_size_attribute_sets_image_size(crops):
    network = build_network_for_224_pixels()
    network.input_size = 224
    assert embed_crops(network, crops, CENTERED_SCALING).shape == (5, 8)


def test_export_includes_per_channel_bgr_scaling(crops):
    scaling = IMAGENET_SCALING.replace("rgb", "bgr")
    kinbase.export(build_convnet(), output="exported.onnx", input_scaling=scaling)
    [actual] = onnxruntime.InferenceSession("exported.onnx").run(None, {"crops": to_nchw(crops)})
    expected = run_module(build_convnet(), crops[..., ::-1], IMAGENET_MEAN, IMAGENET_STD)
    assert_same_direction(actual, expected)


@pytest.mark.skipif(not os.environ.get("KINBASE_TEST_HUB"), reason="KINBASE_TEST_HUB is not set")
@pytest.mark.parametrize(("library_name", "block_count"), [("transformers", 24), ("timm", 9)])
def test_hugging_face_network_matches_module(crops, library_name, block_count):
    library = pytest.importorskip(library_name)
    if library_name == "timm":
        network = library.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    else:
        network = library.AutoModel.from_pretrained("facebook/dinov2-small")
    expected = run_module(network, crops, IMAGENET_MEAN, IMAGENET_STD)
    assert_engines_match(network, crops, expected, IMAGENET_SCALING)
    assert len(find_blocks(trace_graph(network))) == block_count


class TokenNetwork(nn.Module):
    """Applies `pool_tokens`, a function of the module and of (N, 16, 8) tokens."""

    def __init__(self, pool_tokens):
        super().__init__()
        torch.manual_seed(0)
        self.patch_embedding = nn.Conv2d(3, 8, 28, stride=28)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.pool_tokens = pool_tokens

    def forward(self, images):
        return self.pool_tokens(self, self.patch_embedding(images).flatten(2).transpose(1, 2))


def apply_attention_of_three_and_five_dimensions(_, tokens):
    tokens = F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)
    windows = tokens.unflatten(1, (2, 2, 4))
    return F.scaled_dot_product_attention(windows, windows, windows).flatten(1)


def apply_multihead_attention_and_view(module, tokens):
    tokens, _ = module.attention(tokens, tokens, tokens, need_weights=False)
    heads = tokens.contiguous().view(tokens.size(0), 16, 2, 4).transpose(1, 2)
    attended = F.scaled_dot_product_attention(heads, heads, heads)
    return attended.transpose(1, 2).view(tokens.size(0), -1)


def apply_len_and_data(_, tokens):
    return tokens.data.reshape(len(tokens), -1)


@pytest.mark.parametrize(
    "pool_tokens",
    [
        apply_attention_of_three_and_five_dimensions,
        apply_multihead_attention_and_view,
        apply_len_and_data,
    ],
)
def test_calls_that_the_exporter_restricts_match_module(crops, pool_tokens):
    network = TokenNetwork(pool_tokens)
    assert_same_direction(embed_crops(network, crops, CENTERED_SCALING), run_module(network, crops))
