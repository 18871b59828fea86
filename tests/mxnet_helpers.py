"""MXNet 1.9.1 as an oracle. Importing this module skips a test file if MXNet is not installed."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest

from kinbase.backends.mxnet_runtime import import_mxnet

if not importlib.util.find_spec("mxnet"):
    pytest.skip("MXNet is not installed", allow_module_level=True)
mx = import_mxnet()
to_mxnet = mx.nd.ndarray.array  # `mx.nd.array` uses a deprecated SciPy module

MXNET_MARKS = [pytest.mark.mxnet, pytest.mark.filterwarnings("ignore:Cannot decide type")]


def save_random_checkpoint(symbol, prefix, images, adjust_weight=lambda name, weight: weight):
    """Save `symbol` with seeded weights and the BatchNorm statistics of `images`.

    Args:
        symbol: The network.
        prefix: The checkpoint's path without its suffixes. It is returned.
        images: Float array of shape (N, 3, H, W).
        adjust_weight: Maps each weight's name and random value to the value to save.
    """
    rng = np.random.default_rng(0)
    shapes, _, statistic_shapes = symbol.infer_shape(data=images.shape)
    weights = {
        name: to_mxnet(adjust_weight(name, _sample_weight(name, shape, rng)))
        for name, shape in zip(symbol.list_arguments(), shapes, strict=True)
    }
    del weights["data"]
    statistics = {
        name: mx.nd.ones(shape)
        for name, shape in zip(symbol.list_auxiliary_states(), statistic_shapes, strict=True)
    }
    _measure_statistics(symbol, {**weights, "data": to_mxnet(images)}, statistics)
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    mx.model.save_checkpoint(str(prefix), 0, symbol, weights, statistics)
    return prefix


def _sample_weight(name, shape, rng):
    if name.endswith("weight"):
        return rng.standard_normal(shape, np.float32) / np.prod(shape[1:]) ** 0.5
    if name.endswith("gamma") and ("relu" in name or "bn3" in name):
        return rng.uniform(0.1, 0.4, shape)
    if name.endswith("gamma"):
        return rng.uniform(0.7, 1.3, shape)
    return rng.normal(0, 0.1, shape)


def _measure_statistics(symbol, arguments, statistics):
    """Overwrite `statistics` with those of one batch."""
    symbol_json = json.loads(symbol.tojson())
    for node in symbol_json["nodes"]:
        if node["op"] == "BatchNorm":
            node["attrs"]["momentum"] = "0"
    executor = mx.sym.load_json(json.dumps(symbol_json)).bind(
        mx.cpu(),
        args={name: array.copy() for name, array in arguments.items()},
        args_grad={name: array.zeros_like() for name, array in arguments.items()},
        aux_states=statistics,
    )
    # MXNet updates the statistics in the backward pass.
    executor.backward([output.zeros_like() for output in executor.forward(is_train=True)])
    mx.nd.waitall()


def run_checkpoint(prefix, images, output_name=None):
    """Return MXNet's outputs for (N, 3, H, W) images, or only the internal `output_name`."""
    symbol, weights, statistics = mx.model.load_checkpoint(str(prefix), 0)
    if output_name:
        symbol = symbol.get_internals()[output_name]
    arguments = {**weights, "data": to_mxnet(images)}
    executor = symbol.bind(mx.cpu(), arguments, aux_states=statistics, grad_req="null")
    return [output.asnumpy() for output in executor.forward()]


def build_small_symbol(dropout_ratio=0.0):
    """Return the stem, three units and the output layers of ArcFace's r100, with 8 channels."""

    def add_batch_norm(inputs, name, fix_gamma=False):
        return mx.sym.BatchNorm(inputs, fix_gamma=fix_gamma, eps=2e-5, momentum=0.9, name=name)

    def add_conv(inputs, name, kernel_size=3, stride=1):
        return mx.sym.Convolution(
            inputs,
            num_filter=8,
            kernel=(kernel_size,) * 2,
            stride=(stride,) * 2,
            pad=(kernel_size // 2,) * 2,
            no_bias=True,
            name=name,
        )

    def add_prelu(inputs, name):
        return mx.sym.LeakyReLU(inputs, act_type="prelu", name=name)

    features = (mx.sym.identity(mx.sym.var("data")) - 127.5) * 0.0078125
    features = add_prelu(add_batch_norm(add_conv(features, "conv0", stride=4), "bn0"), "relu0")
    for unit, stride in (("u1", 2), ("u2", 1), ("u3", 2)):
        residual = add_conv(add_batch_norm(features, f"{unit}_bn1"), f"{unit}_conv1")
        residual = add_prelu(add_batch_norm(residual, f"{unit}_bn2"), f"{unit}_relu")
        residual = add_batch_norm(add_conv(residual, f"{unit}_conv2", stride=stride), f"{unit}_bn3")
        shortcut = features
        if stride == 2:
            shortcut = add_conv(features, f"{unit}_sc", kernel_size=1, stride=2)
            shortcut = add_batch_norm(shortcut, f"{unit}_scbn")
        features = residual + shortcut
    features = mx.sym.Dropout(add_batch_norm(features, "bn1"), p=dropout_ratio)
    embedding = mx.sym.FullyConnected(features, num_hidden=32, name="pre_fc1")
    return add_batch_norm(embedding, "fc1", fix_gamma=True)


def build_classifier(prefix, class_count):
    """Return the paper's Gluon block: a checkpoint's symbol, L2 normalisation and `head`."""
    embedding = mx.sym.load(f"{prefix}-symbol.json")
    norm = mx.sym.sqrt(mx.sym.sum(embedding**2, axis=1, keepdims=True) + 1e-6)
    scaled_embedding = mx.sym.broadcast_div(embedding, norm) * 32
    logits = mx.sym.FullyConnected(scaled_embedding, num_hidden=class_count, name="head")
    return mx.gluon.SymbolBlock([logits], [mx.sym.var("data")])
