"""Translate MXNet operators to ONNX nodes."""

import re

import numpy as np

from kinbase.graph import Graph
from kinbase.graph.formats.mxnet_symbol import parse_value_name

_DIRECT_OPERATORS = {
    **dict.fromkeys(("_copy", "identity", "BlockGrad"), "Identity"),
    **dict.fromkeys(("elemwise_add", "broadcast_add", "_Plus", "_plus"), "Add"),
    **dict.fromkeys(("elemwise_mul", "broadcast_mul", "_Mul", "_mul"), "Mul"),
    "Flatten": "Flatten",
}
_SCALAR_OPERATORS = {
    **dict.fromkeys(("_plus_scalar", "_PlusScalar"), "Add"),
    **dict.fromkeys(("_minus_scalar", "_MinusScalar"), "Sub"),
    **dict.fromkeys(("_mul_scalar", "_MulScalar"), "Mul"),
    **dict.fromkeys(("_div_scalar", "_DivScalar"), "Div"),
}
_ACTIVATIONS = {"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh"}


class _Attributes(dict[str, str]):
    """An operator's attributes, which a symbol stores as strings."""

    def get_bool(self, name: str, default: bool = False) -> bool:
        return self.get(name, str(default)).lower() in ("true", "1")

    def get_float(self, name: str, default: float) -> float:
        return float(self.get(name, default))

    def get_integers(self, name: str, default: int = 1) -> list[int]:
        """Return a tuple attribute, or `default` for both spatial axes if it is absent."""
        integers = [int(digits) for digits in re.findall(r"-?\d+", self.get(name, ""))]
        return integers or [default] * 2

    def get_window(self) -> dict[str, list[int]]:
        """Return the ONNX attributes `strides` and `pads` of a convolution or pooling."""
        return {"strides": self.get_integers("stride"), "pads": self.get_integers("pad", 0) * 2}


def try_add_operator(
    graph: Graph, operator: str, output: str, inputs: list[str], raw_attributes: dict[str, str]
) -> bool:
    """Add the ONNX equivalent of an MXNet operator to `graph`.

    Args:
        graph: The graph, which already has the operator's weights.
        operator: The MXNet operator, such as "Convolution".
        output: The name for its output value.
        inputs: The names of its inputs and weights.
        raw_attributes: Its attributes as the symbol stores them.

    Returns:
        False if the operator, with these attributes, is not supported.
    """
    attributes = _Attributes(raw_attributes)
    value = inputs[0]
    activation = attributes.get("act_type")
    match operator:
        case _ if operator in _DIRECT_OPERATORS:
            graph.add_node(_DIRECT_OPERATORS[operator], output, *inputs)
        case _ if operator in _SCALAR_OPERATORS:
            scalar = np.array(float(attributes["scalar"]), np.float32)
            graph.add_node(_SCALAR_OPERATORS[operator], output, value, scalar)
        case "Convolution":
            dilations = attributes.get_integers("dilate")
            group = int(attributes.get("num_group", 1))
            window = attributes.get_window()
            graph.add_node("Conv", output, *inputs, dilations=dilations, group=group, **window)
        case "FullyConnected" if attributes.get_bool("flatten", True):
            flattened = graph.add_node("Flatten", f"{output}:flat", value)
            graph.add_node("Gemm", output, flattened, *inputs[1:], transB=1)
        case "BatchNorm" if attributes.get("axis", "1") == "1":
            _add_batch_norm(graph, output, inputs, attributes)
        case "Activation" if activation in _ACTIVATIONS:
            graph.add_node(_ACTIVATIONS[activation], output, value)
        case "LeakyReLU" if activation == "prelu":
            graph.add_node("PRelu", output, *inputs)
        case "LeakyReLU" if activation in ("leaky", None):
            graph.add_node("LeakyRelu", output, value, alpha=attributes.get_float("slope", 0.25))
        case "Dropout":
            ratio = np.array(attributes.get_float("p", 0.5), np.float32)
            graph.add_node("Dropout", output, value, ratio)
        case "Pooling":
            return _try_add_pooling(graph, output, value, attributes)
        case "Concat":
            graph.add_node("Concat", output, *inputs, axis=int(attributes.get("dim", 1)))
        case "Reshape" if _is_onnx_reshape(attributes):
            shape = np.array(attributes.get_integers("shape"), np.int64)
            graph.add_node("Reshape", output, value, shape)
        case "SoftmaxActivation" if attributes.get("mode") == "channel":
            graph.add_node("Softmax", output, value, axis=1)
        case "UpSampling" if attributes["sample_type"] == "nearest" and len(inputs) == 1:
            scales = np.array([1, 1, *attributes.get_integers("scale") * 2], np.float32)
            graph.add_node("Resize", output, value, "", scales)
        case "Crop" if len(inputs) == 2 and attributes.keys() <= {"num_args"}:
            starts = np.zeros(2, np.int64)
            ends = graph.add_node("Shape", f"{output}:size", inputs[1], start=2)
            graph.add_node("Slice", output, value, starts, ends, np.array([2, 3], np.int64))
        case "L2Normalization" if attributes.get("mode", "instance") == "instance":
            flattened = graph.add_node("Flatten", f"{output}:flat", value)
            graph.add_node("LpNormalization", output, flattened)
        case _:
            return False
    return True


def _is_onnx_reshape(attributes: _Attributes) -> bool:
    """Return whether the shape is present and has none of MXNet's special values below -1."""
    shape = attributes.get_integers("shape", default=-2)
    return min(shape) >= -1 and not attributes.get_bool("reverse")


def _add_batch_norm(graph: Graph, output: str, inputs: list[str], attributes: _Attributes) -> None:
    # The oldest symbols do not list the running statistics as inputs.
    layer_name, _ = parse_value_name(output)
    statistics = inputs[3:] or [f"{layer_name}_moving_mean", f"{layer_name}_moving_var"]
    if attributes.get_bool("fix_gamma", True):
        scale_name = inputs[1]
        graph.weights[scale_name] = np.ones_like(graph.weights[scale_name])
        graph.frozen_weight_names |= {scale_name}
    graph.add_node(
        "BatchNormalization",
        output,
        *inputs[:3],
        *statistics,
        epsilon=attributes.get_float("eps", 1e-3),
        momentum=attributes.get_float("momentum", 0.9),
    )


def _try_add_pooling(graph: Graph, output: str, value: str, attributes: _Attributes) -> bool:
    pool_type = attributes.get("pool_type", "max")
    convention = attributes.get("pooling_convention", "valid")
    is_global = attributes.get_bool("global_pool")
    window = {
        "kernel_shape": attributes.get_integers("kernel"),
        "ceil_mode": int(convention == "full"),
        **attributes.get_window(),
    }
    if pool_type == "avg" and is_global:
        graph.add_node("GlobalAveragePool", output, value)
    elif pool_type == "avg" and convention == "valid":
        counts_padding = attributes.get("count_include_pad", "None").lower() not in ("false", "0")
        graph.add_node(
            "AveragePool", output, value, count_include_pad=int(counts_padding), **window
        )
    elif pool_type == "max" and not is_global and convention != "same":
        graph.add_node("MaxPool", output, value, **window)
    else:
        return False
    return True
