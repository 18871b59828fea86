"""Each operator, with each of its attributes, computes what ONNX Runtime computes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import embed_crops, to_nchw
from onnx import TensorProto, numpy_helper
from onnx_helpers import (
    CROPS,
    ModelWriter,
    assert_matches_onnx_runtime,
    generate_weights,
    run_onnx_runtime,
)
from reference_networks import CENTERED_SCALING, assert_engines_match

from kinbase.backends.torch_network import GraphModule
from kinbase.errors import UnsupportedModelError
from kinbase.models.loading import load_model

VECTOR = generate_weights(4)
ROW = generate_weights(7)
HEADS = {"q_num_heads": 4, "kv_num_heads": 4}
# Nodes that compute other inputs than "x" of shape (N, 4, 4, 7), by output name.
INPUT_NODES = {
    "positive": ("Exp", "x"),
    "small": ("Tanh", "x"),
    "channels_last": ("Transpose", "x", {"perm": [0, 2, 3, 1]}),
    "square": ("Slice", "x", [0], [4], [3]),
    "tokens": ("Reshape", "x", [0, 4, 28]),
    "volume": ("Reshape", "x", [0, 2, 2, 4, 7]),
    "matrix": ("Flatten", "x"),
    "pooled": ("GlobalAveragePool", "x"),
    "two_heads": ("Slice", "x", [0], [2], [1]),
    "is_positive": ("Greater", "x", 0.0),
    "is_small": ("Less", "x", ROW),
}


def make_case(op_type, *inputs, opset=20, **attributes):
    input_names = [value for value in inputs if isinstance(value, str) and value]
    settings = [f"{name}={value}" for name, value in attributes.items()]
    case_id = " ".join([f"{op_type}-{opset}", *input_names, *settings])
    return pytest.param(op_type, inputs, attributes, opset, id=case_id)


def make_pooling_cases(op_type, **attributes):
    windows = [
        # In the first, a window would start in the trailing padding of the width.
        {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
        {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [0, 0, 0, 1], "ceil_mode": 1},
        {"kernel_shape": [3, 3], "pads": [2, 2, 2, 2]},
        {"kernel_shape": [2, 2], "dilations": [2, 3], "pads": [1, 0, 0, 1]},
        {"kernel_shape": [2, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
    ]
    return [
        *(make_case(op_type, "x", **window, **attributes) for window in windows),
        make_case(op_type, "tokens", kernel_shape=[3], strides=[2], ceil_mode=1, **attributes),
        make_case(op_type, "volume", kernel_shape=[2, 2, 2], **attributes),
    ]


UNARY_OPERATORS = [
    *("Abs", "Atan", "Ceil", "Celu", "Cos", "Cosh", "Elu", "Erf", "Exp", "Floor", "Gelu"),
    *("GlobalAveragePool", "GlobalMaxPool", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu"),
    *("Mish", "Neg", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus"),
    *("Softsign", "Tanh", "ThresholdedRelu"),
]
PADDING_MODES = ["edge", "reflect", "wrap"]
REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
CASES = [
    *(make_case(op_type, "x") for op_type in UNARY_OPERATORS),
    *(make_case(op_type, "positive") for op_type in ("Log", "Reciprocal", "Sqrt")),
    *(make_case(op_type, "x", ROW) for op_type in ("Add", "Div", "Mul", "Sub", "Sum", "Mean")),
    *(make_case(op_type, "x", "small", ROW) for op_type in ("Max", "Mean", "Min", "Sum")),
    *(make_case(op_type, "x", ROW) for op_type in ("Greater", "GreaterOrEqual", "LessOrEqual")),
    *(make_case(op_type, "is_positive", "is_small") for op_type in ("And", "Equal", "Or", "Xor")),
    *(make_case(f"Reduce{name}", "x", [1, -1], keepdims=0) for name in REDUCTIONS),
    *make_pooling_cases("MaxPool"),
    *make_pooling_cases("AveragePool"),
    *make_pooling_cases("AveragePool", count_include_pad=1),
    make_case("Attention", "x", "small", "x", opset=23),
    make_case("Attention", "x", "small", "x", opset=23, is_causal=1, scale=0.7),
    make_case("Attention", "x", "two_heads", "two_heads", opset=23, softcap=2.0),
    make_case("Attention", "x", "x", "x", np.tri(4, dtype=bool), opset=24),
    make_case("Attention", "tokens", "tokens", "tokens", generate_weights(4, 4), opset=23, **HEADS),
    make_case("BatchNormalization", "tokens", VECTOR, -VECTOR, VECTOR, VECTOR**2, epsilon=0.1),
    make_case("Cast", "positive", to=TensorProto.INT16),
    make_case("Cast", "x", to=TensorProto.DOUBLE, round_mode="up", opset=24),
    make_case("Clip", "x", "", 0.5),
    make_case("Clip", "x", [-0.5], [0.5]),
    make_case("Clip", "x", min=-0.5, opset=10),
    make_case("Concat", "x", "small", axis=-2),
    make_case("Conv", "tokens", generate_weights(2, 4, 3), pads=[1, 2], strides=[2]),
    make_case("Conv", "volume", generate_weights(2, 2, 2, 2, 2), auto_pad="SAME_UPPER"),
    make_case("Conv", "x", generate_weights(4, 2, 2, 2), VECTOR, group=2, dilations=[1, 2]),
    make_case("CumSum", "x", 1),
    make_case("CumSum", "x", [-1], exclusive=1, reverse=1),
    make_case("DepthToSpace", "x", blocksize=2),
    make_case("Dropout", "x", 0.5),
    make_case("Einsum", "x", "small", equation="bhqd,bhkd->bhqk"),
    make_case("Einsum", "x", generate_weights(7, 3), equation="...d,de"),
    make_case("Elu", "x", alpha=0.3),
    make_case("Expand", "pooled", [2, 3]),
    make_case("Flatten", "x", axis=-3),
    make_case("Gather", "x", [[0, -1], [2, 2]], axis=-1),
    make_case("Gelu", "x", approximate="tanh"),
    make_case("Gemm", "matrix", generate_weights(112, 4), VECTOR, alpha=0.5, beta=2.0),
    make_case("GlobalAveragePool", "tokens"),
    make_case("GlobalMaxPool", "volume"),
    make_case("GroupNormalization", "x", VECTOR, -VECTOR, num_groups=2, opset=21),
    make_case("HardSigmoid", "x", alpha=0.4, beta=0.3),
    make_case("InstanceNormalization", "x", VECTOR, -VECTOR, epsilon=0.1),
    make_case("InstanceNormalization", "tokens", VECTOR, -VECTOR),
    make_case("LRN", "x", size=3, alpha=0.5, beta=0.6, bias=2.0),
    make_case("LayerNormalization", "x", generate_weights(4, 7), axis=2, epsilon=0.1),
    make_case("LayerNormalization", "x", ROW, ROW, axis=1),
    make_case("LogSoftmax", "x", axis=1),
    make_case("LogSoftmax", "x", axis=2, opset=11),
    make_case("LpNormalization", "x", axis=1, p=1),
    make_case("MatMul", "x", ROW),
    make_case("MatMul", generate_weights(3, 4), "x"),
    make_case("MeanVarianceNormalization", "x", axes=[2, 3]),
    make_case("Mod", "x", 0.7, fmod=1),
    make_case("Not", "is_positive"),
    make_case("PRelu", "channels_last", VECTOR),
    make_case("PRelu", "channels_last", VECTOR.reshape(1, 1, 4)),
    make_case("PRelu", "square", VECTOR),
    make_case("PRelu", "tokens", VECTOR.reshape(4, 1)),
    make_case("PRelu", "x", VECTOR.reshape(1, 4, 1, 1)),
    make_case("PRelu", "x", generate_weights(4, 4, 7)),
    make_case("PRelu", "x", ROW),
    *(make_case("Pad", "x", [0, 0, 1, 2, 0, 0, 3, 0], mode=mode) for mode in PADDING_MODES),
    make_case("Pad", "x", [1, -1, 0, 2], [0.5], [-1, 1]),
    make_case("Pad", "x", pads=[0, 0, 1, 0, 0, 1, 0, 0], value=2.0, opset=10),
    make_case("Pow", "x", 3),
    make_case("RMSNormalization", "x", ROW, opset=23),
    make_case("ReduceL1", "x", axes=[2], opset=13),
    make_case("ReduceMean", "x", noop_with_empty_axes=1),
    make_case("Resize", "x", "", [1, 1, 2.0, 1.5]),
    make_case("Resize", "x", "", "", [3, 9], axes=[2, 3], mode="cubic"),
    make_case("Resize", "x", "", [1, 1, 0.5, 0.6], mode="linear", antialias=1),
    make_case("Resize", "x", [1, 1, 2.0, 2.0], mode="linear", opset=10),
    make_case("Upsample", "x", scales=[1.0, 1.0, 2.0, 2.0], opset=7),
    make_case("Selu", "x", alpha=2.0, gamma=0.5),
    make_case("Slice", "x", [-1, 3], [-(2**63), 0], [3, 1], [-2, -1]),
    make_case("Slice", "x", starts=[1], ends=[99], axes=[2], opset=9),
    make_case("Softmax", "x", axis=1),
    make_case("Softmax", "x", opset=11),
    make_case("Softmax", "x", axis=-2, opset=12),
    make_case("Softmax", "x", axis=3, opset=9),
    make_case("SpaceToDepth", "square", blocksize=2),
    make_case("Squeeze", "pooled"),
    make_case("Swish", "x", alpha=1.5, opset=24),
    make_case("Tan", "small"),
    make_case("Tile", "x", [1, 2, 1, 2]),
    make_case("Unsqueeze", "x", [-1, 1]),
    make_case("Where", "is_positive", "x", ROW),
]


def write_operator_model(op_type, inputs, attributes, opset):
    writer = ModelWriter()
    for name in dict.fromkeys(value for value in inputs if isinstance(value, str)):
        if name in INPUT_NODES:
            input_type, *arguments = INPUT_NODES[name]
            input_attributes = arguments.pop() if isinstance(arguments[-1], dict) else {}
            writer.add(input_type, *arguments, output=name, **input_attributes)
    output = writer.add(op_type, *inputs, **attributes)
    writer.add("Cast", output, to=TensorProto.FLOAT)
    return writer.save(opset=opset)


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "opset"), CASES)
def test_operator_matches_onnx_runtime(op_type, inputs, attributes, opset):
    assert_matches_onnx_runtime(write_operator_model(op_type, inputs, attributes, opset))


@pytest.mark.parametrize("attributes", [{"num_outputs": 3}, {}], ids=["uneven", "given sizes"])
def test_split_matches_onnx_runtime(attributes):
    writer = ModelWriter()
    sizes = [] if attributes else [[1, 4, 2]]
    parts = writer.add("Split", "x", *sizes, output=["a", "b", "c"], axis=-1, **attributes)
    writer.add("Concat", *reversed(parts), axis=-1)
    assert_matches_onnx_runtime(writer.save())


def test_split_of_weights_is_folded():
    writer = ModelWriter()
    scale, shift = writer.add("Split", generate_weights(2, 7), output=["a", "b"], num_outputs=2)
    writer.add("Add", writer.add("Mul", "x", scale), shift)
    assert_matches_onnx_runtime(writer.save())


def test_batch_dependent_range_and_fill_match_onnx_runtime():
    writer = ModelWriter()
    shape = writer.add("Shape", "x")
    image_indices = writer.add("Range", 0, writer.add("Gather", shape, 0), 1)
    ones = writer.add("ConstantOfShape", shape, value=numpy_helper.from_array(np.float32([1])))
    writer.add("Add", writer.add("Gather", "x", image_indices), ones)
    assert_matches_onnx_runtime(writer.save())


def test_pooling_with_ceil_mode_feeds_a_linear_layer():
    writer = ModelWriter()
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 1, 1, 1]}
    pooled = writer.add("MaxPool", "x", ceil_mode=1, **window)
    writer.add("Gemm", writer.add("Flatten", pooled), generate_weights(4 * 3 * 4, 8))
    assert_matches_onnx_runtime(writer.save(opset=11))


def test_dropout_exported_in_training_mode_is_disabled():
    writer = ModelWriter()
    expected = run_onnx_runtime(writer.save(), to_nchw(CROPS, 127.5, 127.5))
    writer.add("Dropout", "x", 0.5, True)
    actual = embed_crops(writer.save(), CROPS, CENTERED_SCALING)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_second_output_of_an_operator_is_refused_by_name():
    writer = ModelWriter()
    _, indices = writer.add("MaxPool", "x", output=["maxima", "indices"], kernel_shape=[2, 2])
    writer.add("Cast", indices, to=TensorProto.FLOAT)
    with pytest.raises(UnsupportedModelError, match="MaxPool with several outputs"):
        embed_crops(writer.save(), CROPS, CENTERED_SCALING)


def test_operator_of_another_domain_is_refused_by_name():
    writer = ModelWriter()
    writer.add("Relu", "x", domain="com.example")
    with pytest.raises(UnsupportedModelError, match=r"com\.example\.Relu"):
        embed_crops(writer.save(), CROPS, CENTERED_SCALING)


@pytest.mark.parametrize("slope_shape", [(4,), (4, 1, 1), (4, 4, 4)])
def test_prelu_slope_gradient_sums_over_its_broadcast_axes(slope_shape):
    path = write_operator_model("PRelu", ["square", generate_weights(*slope_shape)], {}, 20)
    graph = load_model(path, CENTERED_SCALING).backbone.graph
    module = GraphModule(replace(graph, output_names=["square", *graph.output_names]))
    inputs, outputs = module(torch.from_numpy(to_nchw(CROPS, 127.5, 127.5)))
    outputs.sum().backward()
    _, slope = module.parameters()
    expected = inputs.clamp(max=0).sum_to_size(slope_shape)
    torch.testing.assert_close(slope.grad.reshape(slope_shape), expected)


def test_attention_mask_is_not_trained():
    path = write_operator_model("Attention", ["x"] * 3, {"is_causal": 1}, 23)
    graph = load_model(path, CENTERED_SCALING).backbone.graph
    assert graph.get_trainable_weight_names() == ["weight0"]


def test_swiglu_matches_its_formula():
    maps = run_onnx_runtime(ModelWriter().save(), to_nchw(CROPS, 127.5, 127.5))
    path = write_operator_model("SwiGLU", ["x", "small"], {}, 28)
    assert_engines_match(path, CROPS, maps / (1 + np.exp(-maps)) * np.tanh(maps))


def test_rotary_embedding_matches_onnx_runtime():
    writer = ModelWriter()
    heads = writer.add("Slice", "x", [0], [6], [3])
    angles = generate_weights(1, 4, 3)
    writer.add("RotaryEmbedding", heads, np.cos(angles), np.sin(angles))
    assert_matches_onnx_runtime(writer.save(opset=23, batch_size=1))


def test_interpolation_is_not_trained():
    path = write_operator_model("Resize", ["x", "", [1, 1, 2.0, 2.0]], {"mode": "linear"}, 20)
    graph = load_model(path, CENTERED_SCALING).backbone.graph
    assert graph.get_trainable_weight_names() == ["weight0"]
