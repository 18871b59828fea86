"""IResNet of any depth, with the state dict keys of arcface_torch or of AdaFace."""

import numpy as np

from kinbase.graph import Graph
from kinbase.graph.architectures.builder import GraphBuilder

_ARCFACE_BRANCH_LAYERS = ("bn1", "conv1", "bn2", "prelu", "conv2", "bn3")
_ADAFACE_DROPOUT_RATIO = 0.4


def build_arcface_iresnet(builder: GraphBuilder) -> Graph:
    """Return the IResNet of insightface's arcface_torch."""
    features = builder.add_conv(builder.input_name, "conv1")
    features = builder.add_batch_norm(features, "bn1")
    features = builder.add_prelu(features, "prelu")
    for stage in range(1, 5):
        # At least one, so that a missing stage is reported as a missing weight.
        unit_count = max(1, builder.count_layers(f"layer{stage}.{{}}.conv1"))
        for unit_index in range(unit_count):
            unit = f"layer{stage}.{unit_index}"
            shortcut = features
            stride = 1
            if unit_index == 0:
                stride = 2
                shortcut = builder.add_conv_batch_norm(features, f"{unit}.downsample", stride)
            keys = [f"{unit}.{layer}" for layer in _ARCFACE_BRANCH_LAYERS]
            residual = _add_residual_branch(builder, features, keys, stride)
            features = builder.add_node("Add", residual, shortcut)
    features = builder.add_batch_norm(features, "bn2")
    embedding = builder.add_linear(features, "fc")
    return builder.build_graph(builder.add_batch_norm(embedding, "features", freeze_scale=True))


def build_adaface_iresnet(builder: GraphBuilder) -> Graph:
    """Return the IResNet of AdaFace and CVLface."""
    features = builder.add_conv_batch_norm(builder.input_name, "input_layer")
    features = builder.add_prelu(features, "input_layer.2")
    for unit_index in range(builder.count_layers("body.{}.res_layer.1")):
        unit = f"body.{unit_index}"
        shortcut = features
        stride = 1
        if builder.has_layer(f"{unit}.shortcut_layer.0"):
            stride = 2
            shortcut = builder.add_conv_batch_norm(features, f"{unit}.shortcut_layer", stride)
        elif unit_index == 0:
            stride = 2
            shortcut = builder.add_node("MaxPool", features, kernel_shape=[1, 1], strides=[2, 2])
        keys = [f"{unit}.res_layer.{layer_index}" for layer_index in range(6)]
        residual = _add_residual_branch(builder, features, keys, stride)
        features = builder.add_node("Add", residual, shortcut)
    features = builder.add_batch_norm(features, "output_layer.0")
    features = builder.add_node("Dropout", features, np.array(_ADAFACE_DROPOUT_RATIO, np.float32))
    embedding = builder.add_linear(features, "output_layer.3")
    return builder.build_graph(builder.add_batch_norm(embedding, "output_layer.4"))


def _add_residual_branch(builder: GraphBuilder, value: str, keys: list[str], stride: int) -> str:
    input_norm, first_conv, inner_norm, prelu, second_conv, output_norm = keys
    value = builder.add_batch_norm(value, input_norm)
    value = builder.add_conv(value, first_conv)
    value = builder.add_batch_norm(value, inner_norm)
    value = builder.add_prelu(value, prelu)
    value = builder.add_conv(value, second_conv, stride)
    return builder.add_batch_norm(value, output_norm)
