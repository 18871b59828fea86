"""Small PyTorch modules that stand in for a researcher's network, and their expected outputs."""

import numpy as np
import torch
from helpers import assert_same_direction, embed_crops, to_nchw
from torch import nn
from torch.nn import functional as F

CENTERED_SCALING = "rgb,127.5,127.5"
IMAGENET_MEAN = np.array([123.675, 116.28, 103.53]).reshape(3, 1, 1)
IMAGENET_STD = np.array([58.395, 57.12, 57.375]).reshape(3, 1, 1)
IMAGENET_SCALING = ",".join(map(str, ["rgb", *IMAGENET_MEAN.flat, *IMAGENET_STD.flat]))
CPU_ENGINES = ("torch", "openvino")


def build_convnet():
    """Return a CNN without an output layer. It has the strided 1×1 filters that oneDNN breaks."""
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 1, stride=2), nn.ReLU()),
        *(nn.Conv2d(8, 8, 1, stride=2), nn.ReLU()),
        *(nn.Conv2d(8, 24, 7, stride=7), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten()),
    ).eval()


class TransformerLayer(nn.Module):
    """Pre-norm attention with two heads, and an MLP."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(24)
        self.qkv = nn.Linear(24, 72)
        self.projection = nn.Linear(24, 24)
        self.mlp = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 48), nn.GELU(), nn.Linear(48, 24))

    def forward(self, tokens):
        batch_size, token_count, width = tokens.shape
        qkv = self.qkv(self.norm(tokens)).reshape(batch_size, token_count, 3, 2, -1)
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4).unbind(0))
        attended = attended.transpose(1, 2).reshape(batch_size, token_count, width)
        tokens = tokens + self.projection(attended)
        return tokens + self.mlp(tokens)


class VisionTransformer(nn.Module):
    """Like those on model hubs, it has a class token, interpolated positions and two outputs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.patch_embedding = nn.Conv2d(3, 24, 16, stride=16)
        self.norm = nn.LayerNorm(24)
        self.class_token = nn.Parameter(torch.randn(1, 1, 24) / 10)
        self.position_embedding = nn.Parameter(torch.randn(1, 24, 4, 4) / 10)
        self.layers = nn.Sequential(TransformerLayer(), TransformerLayer(), TransformerLayer())

    def forward(self, images):
        patches = self.patch_embedding(images)
        positions = F.interpolate(self.position_embedding, patches.shape[2:], mode="bicubic")
        patches = patches + positions
        class_tokens = self.class_token.expand(patches.shape[0], -1, -1)
        tokens = torch.cat([class_tokens, patches.flatten(2).transpose(1, 2)], 1)
        tokens = self.norm(self.layers(tokens))
        return tokens, tokens[:, 0]


def run_module(network, crops, mean=127.5, std=127.5):
    """Return the embeddings that PyTorch itself computes for `crops`, in evaluation mode."""
    pixels = to_nchw(crops, mean, std).astype(np.float32)
    with torch.no_grad():
        outputs = network.eval()(torch.from_numpy(pixels))
    return (outputs if isinstance(outputs, torch.Tensor) else outputs[1]).numpy()


def assert_engines_match(model, crops, expected, input_scaling=CENTERED_SCALING, tolerance=1e-4):
    """Assert that both CPU engines embed `crops` in the direction of `expected`."""
    for engine in CPU_ENGINES:
        actual = embed_crops(model, crops, input_scaling, engine=engine)
        assert_same_direction(actual, expected, tolerance)
