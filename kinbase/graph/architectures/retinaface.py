"""RetinaFace on MobileNet-0.25 or ResNet-50, with the keys of biubug6/Pytorch_Retinaface."""

import numpy as np

from kinbase.graph import Graph
from kinbase.graph.architectures.builder import GraphBuilder

_BGR_MEAN = np.array([104, 117, 123], np.float32).reshape(3, 1, 1)
_MOBILENET_LEAKY_SLOPE = 0.1
_MOBILENET_STRIDES_PER_STAGE = ((2, 1, 2, 1, 2, 1), (2, 1, 1, 1, 1, 1), (2, 1))
_RESNET_UNITS_PER_STAGE = (3, 4, 6, 3)


def build_retinaface(builder: GraphBuilder) -> Graph:
    """Return a graph from BGR pixels to the class, box and landmark maps at strides 8, 16, 32."""
    pixels = builder.add_node("Sub", builder.input_name, _BGR_MEAN)
    if builder.has_layer("body.stage1.0.0"):
        stage_outputs = _add_mobilenet(builder, pixels)
        leaky_slope = _MOBILENET_LEAKY_SLOPE
    else:
        stage_outputs = _add_resnet(builder, pixels)
        leaky_slope = 0.0

    outputs = []
    for level, features in enumerate(_add_feature_pyramid(builder, stage_outputs, leaky_slope)):
        context = _add_context_module(builder, features, f"ssh{level + 1}", leaky_slope)
        for head in ("ClassHead", "BboxHead", "LandmarkHead"):
            outputs.append(builder.add_conv(context, f"{head}.{level}.conv1x1"))
    return builder.build_graph(*outputs)


def _add_activated_conv(builder: GraphBuilder, value: str, key: str, leaky_slope: float) -> str:
    return builder.add_node("LeakyRelu", builder.add_conv_batch_norm(value, key), alpha=leaky_slope)


def _add_feature_pyramid(
    builder: GraphBuilder, stage_outputs: list[str], leaky_slope: float
) -> list[str]:
    """Add a three-level FPN, and return its outputs from the finest to the coarsest."""
    pyramid = [
        _add_activated_conv(builder, features, f"fpn.output{level + 1}", leaky_slope)
        for level, features in enumerate(stage_outputs)
    ]
    for level in (1, 0):
        target_shape = builder.add_node("Shape", pyramid[level])
        # ONNX's default modes would sample other cells than PyTorch where a side is odd.
        upsampled = builder.add_node(
            "Resize",
            pyramid[level + 1],
            "",
            "",
            target_shape,
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
        merged = builder.add_node("Add", pyramid[level], upsampled)
        pyramid[level] = _add_activated_conv(builder, merged, f"fpn.merge{level + 1}", leaky_slope)
    return pyramid


def _add_context_module(builder: GraphBuilder, value: str, key: str, leaky_slope: float) -> str:
    """Add an SSH module, which concatenates branches with 3×3, 5×5 and 7×7 receptive fields."""
    hidden_5x5 = _add_activated_conv(builder, value, f"{key}.conv5X5_1", leaky_slope)
    hidden_7x7 = _add_activated_conv(builder, hidden_5x5, f"{key}.conv7X7_2", leaky_slope)
    branches = (
        builder.add_conv_batch_norm(value, f"{key}.conv3X3"),
        builder.add_conv_batch_norm(hidden_5x5, f"{key}.conv5X5_2"),
        builder.add_conv_batch_norm(hidden_7x7, f"{key}.conv7x7_3"),
    )
    return builder.add_node("Relu", builder.add_node("Concat", *branches, axis=1))


def _add_mobilenet(builder: GraphBuilder, features: str) -> list[str]:
    """Add the backbone, and return the outputs of its three stages."""

    def add_layer(
        value: str, unit: str, conv_index: int, stride: int = 1, depthwise: bool = False
    ) -> str:
        value = builder.add_conv(value, f"{unit}.{conv_index}", stride, depthwise)
        value = builder.add_batch_norm(value, f"{unit}.{conv_index + 1}")
        return builder.add_node("LeakyRelu", value, alpha=_MOBILENET_LEAKY_SLOPE)

    stage_outputs = []
    for stage, strides in enumerate(_MOBILENET_STRIDES_PER_STAGE, 1):
        for unit_index, stride in enumerate(strides):
            unit = f"body.stage{stage}.{unit_index}"
            is_stem = (stage, unit_index) == (1, 0)
            features = add_layer(features, unit, 0, stride, depthwise=not is_stem)
            if not is_stem:
                features = add_layer(features, unit, 3)
        stage_outputs.append(features)
    return stage_outputs


def _add_resnet(builder: GraphBuilder, features: str) -> list[str]:
    """Add the backbone, and return the outputs of its last three stages."""

    def add_layer(value: str, unit: str, layer_number: int, stride: int = 1) -> str:
        value = builder.add_conv(value, f"{unit}.conv{layer_number}", stride)
        return builder.add_batch_norm(value, f"{unit}.bn{layer_number}")

    features = builder.add_node("Relu", add_layer(features, "body", 1, stride=2))
    features = builder.add_node(
        "MaxPool", features, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
    )
    stage_outputs = []
    for stage, unit_count in enumerate(_RESNET_UNITS_PER_STAGE, 1):
        for unit_index in range(unit_count):
            unit = f"body.layer{stage}.{unit_index}"
            stride = 2 if unit_index == 0 and stage > 1 else 1
            residual = builder.add_node("Relu", add_layer(features, unit, 1))
            residual = builder.add_node("Relu", add_layer(residual, unit, 2, stride))
            shortcut = features
            if unit_index == 0:
                shortcut = builder.add_conv_batch_norm(features, f"{unit}.downsample", stride)
            residual = add_layer(residual, unit, 3)
            features = builder.add_node("Relu", builder.add_node("Add", residual, shortcut))
        stage_outputs.append(features)
    return stage_outputs[1:]
