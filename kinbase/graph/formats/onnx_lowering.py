"""Rewrite the operators on which engines or opsets disagree, in forms that have one meaning."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from string import ascii_lowercase

import numpy as np
from onnx import numpy_helper

from kinbase.graph import Graph, Node, Shapes
from kinbase.graph.formats.onnx_resizing import measure_resize_matrices

_FIRST_SINGLE_AXIS_SOFTMAX_OPSET = 13
# The inputs that are scalars, and that some exporters write with the shape (1,).
_SCALAR_INPUT_INDICES = {"Clip": (1, 2), "CumSum": (1,), "Dropout": (1,), "Pad": (2,)}

# Takes the graph, a node and the shape of its first input. Returns the node's replacement, having
# added any nodes that precede it.
_Rule = Callable[[Graph, Node, tuple[int, ...]], Node]


def lower_operators(graph: Graph, shapes: Shapes, opset_version: int) -> Graph:
    """Return an equivalent graph in which each node has its meaning in opset 20.

    Args:
        graph: The nodes as the file states them.
        shapes: The shapes of its values, for any one batch size.
        opset_version: The file's opset.
    """
    lower_resize = partial(_lower_resize, opset_version=opset_version)
    rules = _RULES | dict.fromkeys(("Resize", "Upsample"), lower_resize)
    if opset_version < _FIRST_SINGLE_AXIS_SOFTMAX_OPSET:
        rules |= dict.fromkeys(("LogSoftmax", "Softmax"), _lower_flattening_softmax)
    lowered = replace(graph.copy(), nodes=[])
    for node in graph.nodes:
        for index in _SCALAR_INPUT_INDICES.get(node.op_type, ()):
            if index < len(node.inputs) and node.inputs[index] in graph.weights:
                name = node.inputs[index]
                lowered.weights[name] = graph.weights[name].squeeze()
        if node.op_type in rules:
            constant = graph.weights.get(node.inputs[0])
            shape = shapes.get(node.inputs[0]) if constant is None else constant.shape
            if shape is not None:
                node = rules[node.op_type](lowered, node, shape)
        lowered.nodes.append(node)
    return lowered.extract_subgraph(graph.input_name, graph.output_names)


def _lower_flattening_softmax(graph: Graph, node: Node, shape: tuple[int, ...]) -> Node:
    """An early Softmax normalises over `axis` and all later axes together."""
    axis = node.attributes.get("axis", 1) % len(shape)
    if axis == len(shape) - 1:
        return replace(node, attributes={"axis": -1})
    copied_sizes = [0] * axis
    flat_shape = np.array([*copied_sizes, -1], np.int64)
    flat = graph.add_node("Reshape", f"{node.output}:flat", node.inputs[0], flat_shape)
    normalized = graph.add_node(node.op_type, f"{node.output}:normalized", flat, axis=-1)
    target = graph.add_weight(f"{node.output}:shape", _to_int64([*copied_sizes, *shape[axis:]]))
    return Node("Reshape", (normalized, target), node.output)


def _lower_pooling(graph: Graph, node: Node, shape: tuple[int, ...]) -> Node:
    """Replace `ceil_mode` with trailing padding. No window starts beyond the input."""
    attributes = dict(node.attributes)
    if not attributes.pop("ceil_mode", 0) or "auto_pad" in attributes:  # SAME already rounds up
        return replace(node, attributes=attributes)
    rank = len(shape) - 2
    pads = attributes.get("pads", [0] * 2 * rank)
    leading_pads = pads[:rank]
    trailing_pads = pads[rank:]
    overhangs = []
    for axis, length in enumerate(shape[2:]):
        stride = attributes.get("strides", [1] * rank)[axis]
        dilation = attributes.get("dilations", [1] * rank)[axis]
        window_size = (attributes["kernel_shape"][axis] - 1) * dilation + 1
        padded_length = leading_pads[axis] + length + trailing_pads[axis]
        last_start = math.ceil((padded_length - window_size) / stride) * stride
        starts_in_input = last_start < leading_pads[axis] + length
        overhangs.append(last_start + window_size - padded_length if starts_in_input else 0)

    value = node.inputs[0]
    if any(overhangs) and attributes.pop("count_include_pad", 0) and any(pads):
        # The padding counts in an average, and the overhang does not.
        zero_pads = _to_int64([0, 0, *leading_pads, 0, 0, *trailing_pads])
        value = graph.add_node("Pad", f"{node.output}:padded", value, zero_pads)
        leading_pads = trailing_pads = [0] * rank
    attributes["pads"] = [*leading_pads, *np.add(trailing_pads, overhangs).tolist()]
    return Node(node.op_type, (value,), node.output, attributes)


def _lower_prelu(graph: Graph, node: Node, shape: tuple[int, ...]) -> Node:
    """Give a slope a shape that cannot be read as belonging to another axis."""
    slope_name = node.inputs[1]
    slope = graph.weights.get(slope_name)
    if slope is None or len(shape) <= 2:
        return node
    aligned_shape = (1,) * (len(shape) - slope.ndim) + slope.shape
    if len(shape) == 4 and aligned_shape[1] == slope.size:
        graph.weights[slope_name] = slope.reshape(-1, 1, 1)
    elif slope.shape == shape[1:2]:  # OpenVINO would apply it along axis 1
        graph.weights[slope_name] = slope.reshape(aligned_shape)
    return node


def _lower_sum(graph: Graph, node: Node, shape: tuple[int, ...]) -> Node:
    """Replace Sum and Mean with Add, by which residual blocks are recognised."""
    if len(node.inputs) == 1:
        return Node("Identity", node.inputs, node.output)
    total = node.inputs[0]
    for index, addend in enumerate(node.inputs[1:-1]):
        total = graph.add_node("Add", f"{node.output}:partial{index}", total, addend)
    if node.op_type == "Sum":
        return Node("Add", (total, node.inputs[-1]), node.output)
    total = graph.add_node("Add", f"{node.output}:total", total, node.inputs[-1])
    count = graph.add_weight(f"{node.output}:count", np.array(len(node.inputs), np.float32))
    return Node("Div", (total, count), node.output)


def _lower_squeeze(graph: Graph, node: Node, shape: tuple[int, ...]) -> Node:
    """List the axes, or a batch of one image would lose its first axis too."""
    if len(node.inputs) > 1:
        return node
    if 1 not in shape:
        return Node("Identity", node.inputs, node.output)
    axes = graph.add_weight(f"{node.output}:axes", _to_int64(np.flatnonzero(np.equal(shape, 1))))
    return replace(node, inputs=(node.inputs[0], axes))


def _lower_layer_norm(graph: Graph, node: Node, shape: tuple[int, ...]) -> Node:
    """Broadcast the scale and the shift to the normalised axes, which the engines do not."""
    normalized_shape = shape[node.attributes.get("axis", -1) :]
    for name in graph.weights.keys() & node.inputs[1:]:
        weight = graph.weights[name]
        if weight.shape != normalized_shape and weight.ndim <= len(normalized_shape):
            graph.weights[name] = np.broadcast_to(weight, normalized_shape).copy()
    return node


def _lower_pad(graph: Graph, node: Node, shape: tuple[int, ...]) -> Node:
    """Replace the input `axes` with pads for every axis, and each mode but constant with Gather."""
    value, pads_name, fill_name, axes_name = (*node.inputs, "", "")[:4]
    if pads_name not in graph.weights:
        return node
    pads = np.zeros((2, len(shape)), np.int64)
    pads[:, graph.weights.get(axes_name, slice(None))] = graph.weights[pads_name].reshape(2, -1)
    if "mode" not in node.attributes:
        graph.weights[pads_name] = pads.ravel()
        return replace(node, inputs=(value, pads_name, fill_name)[: 3 if fill_name else 2])
    for axis in np.flatnonzero(pads.any(0)).tolist():
        leading_crop, trailing_crop = np.maximum(-pads[:, axis], 0)
        indices = np.arange(leading_crop, shape[axis] - trailing_crop)
        indices = np.pad(indices, np.maximum(pads[:, axis], 0), node.attributes["mode"])
        value = graph.add_node("Gather", f"{node.output}:axis{axis}", value, indices, axis=axis)
    return Node("Identity", (value,), node.output)


def _lower_resize(graph: Graph, node: Node, shape: tuple[int, ...], opset_version: int) -> Node:
    """Replace any interpolation mode with a Gather or a matrix product along each resized axis."""
    matrices = measure_resize_matrices(node, graph.weights, shape, opset_version)
    if matrices is None:
        return node
    value = node.inputs[0]
    for axis, matrix in matrices.items():
        output = f"{node.output}:axis{axis}"
        if np.isin(matrix, (0, 1)).all():
            value = graph.add_node("Gather", output, value, matrix.argmax(0), axis=axis)
            continue
        matrix_name = graph.add_weight(f"{output}:matrix", matrix)
        graph.frozen_weight_names |= {matrix_name}
        input_term = ascii_lowercase[: len(shape)]
        letter = input_term[axis]
        equation = f"{input_term},{letter}z->{input_term.replace(letter, 'z')}"
        value = graph.add_node("Einsum", output, value, matrix_name, equation=equation)
    return Node("Identity", (value,), node.output)


def _lower_constant_of_shape(graph: Graph, node: Node, shape: tuple[int, ...]) -> Node:
    tensor = node.attributes.get("value")
    fill = np.zeros((), np.float32) if tensor is None else numpy_helper.to_array(tensor).reshape(())
    if fill.dtype.kind not in "iub":
        fill = fill.astype(np.float32)
    fill_name = graph.add_weight(f"{node.output}:fill", fill)
    return Node("Expand", (fill_name, node.inputs[0]), node.output)


def _to_int64(values: object) -> np.ndarray:
    return np.array(values, np.int64)


_RULES: dict[str, _Rule] = {
    "AveragePool": _lower_pooling,
    "ConstantOfShape": _lower_constant_of_shape,
    "LayerNormalization": _lower_layer_norm,
    "MaxPool": _lower_pooling,
    "Mean": _lower_sum,
    "PRelu": _lower_prelu,
    "Pad": _lower_pad,
    "Squeeze": _lower_squeeze,
    "Sum": _lower_sum,
}
