"""The ONNX operators that kinbase supports, and the upgrade of their attributes to opset 20."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

# The operators that broadcast all their inputs against each other.
BROADCASTING_OPERATORS = {
    *("Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max"),
    *("Min", "Mod", "Mul", "Or", "PRelu", "Pow", "Sub", "Where", "Xor"),
}
REDUCTION_OPERATORS = {
    *("ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin"),
    *("ReduceProd", "ReduceSum", "ReduceSumSquare"),
}
# The operators that a graph may contain, and that every engine implements.
SUPPORTED_OPERATORS = {
    *BROADCASTING_OPERATORS,
    *REDUCTION_OPERATORS,
    *("Abs", "Atan", "AveragePool", "BatchNormalization", "Cast", "Ceil", "Clip", "Concat"),
    *("Conv", "Cos", "Cosh", "CumSum", "DepthToSpace", "Dropout", "Einsum", "Elu", "Erf", "Exp"),
    *("Expand", "Flatten", "Floor", "Gather", "Gelu", "Gemm", "GlobalAveragePool"),
    *("GlobalMaxPool", "HardSigmoid", "HardSwish", "Identity", "InstanceNormalization", "IsNaN"),
    *("LRN", "LayerNormalization", "LeakyRelu", "Log", "LogSoftmax", "LpNormalization", "MatMul"),
    *("MaxPool", "Neg", "Not", "Pad", "Range", "Reciprocal", "Relu", "Reshape", "Round", "Selu"),
    *("Shape", "Sigmoid", "Sign", "Sin", "Sinh", "Slice", "Softmax", "Softplus", "Softsign"),
    *("SpaceToDepth", "Sqrt", "Squeeze", "Tan", "Tanh", "ThresholdedRelu", "Tile", "Transpose"),
    "Unsqueeze",
}
# The operators that are replaced with their definition in the ONNX specification.
INLINED_OPERATORS = {
    *("Attention", "Celu", "GroupNormalization", "MeanVarianceNormalization", "Mish"),
    *("RMSNormalization", "RotaryEmbedding", "SwiGLU", "Swish"),
}
# Attributes that later opsets turned into inputs, in the order of those inputs.
_ATTRIBUTES_TURNED_INPUTS = {
    "Clip": ("min", "max"),
    "Dropout": ("ratio",),
    "Pad": ("pads", "value"),
    "Slice": ("starts", "ends", "axes"),
    **dict.fromkeys((*REDUCTION_OPERATORS, "Squeeze", "Unsqueeze"), ("axes",)),
}
_OBSOLETE_ATTRIBUTES = {"spatial", "is_test", "consumed_inputs", "training_mode"}
# Attributes that only concern number formats other than float32.
_PRECISION_ATTRIBUTES = {"round_mode", "saturate", "stash_type"}


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return the attributes of `node` as Python values, without obsolete and redundant ones."""
    attributes = {
        attribute.name: _read_attribute_value(attribute)
        for attribute in node.attribute
        if attribute.name not in _OBSOLETE_ATTRIBUTES | _PRECISION_ATTRIBUTES
    }
    if attributes.get("auto_pad") in ("NOTSET", "VALID"):
        del attributes["auto_pad"]
    if node.op_type == "Pad" and attributes.get("mode") == "constant":
        del attributes["mode"]
    if node.op_type == "AveragePool" and set(attributes.get("dilations", ())) == {1}:
        del attributes["dilations"]
    return attributes


def pop_input_attributes(op_type: str, attributes: dict[str, Any]) -> list[str | np.ndarray]:
    """Remove from `attributes` those that are inputs in opset 20, and return them as inputs."""
    names = _ATTRIBUTES_TURNED_INPUTS.get(op_type, ())
    if not any(name in attributes for name in names):
        return []
    inputs: list[str | np.ndarray] = []
    for name in names:
        value = attributes.pop(name, None)
        dtype = np.float32 if isinstance(value, float) else np.int64
        inputs.append("" if value is None else np.array(value, dtype))
    return inputs


def _read_attribute_value(attribute: onnx.AttributeProto) -> Any:
    if attribute.type == attribute.STRING:
        return attribute.s.decode()
    return helper.get_attribute_value(attribute)
