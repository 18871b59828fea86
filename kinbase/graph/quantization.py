"""Post-training static quantisation of convolutions, as QuantizeLinear/DequantizeLinear pairs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kinbase.graph import Graph, Node

# The minimum and maximum of each quantised layer's input, by value name.
ActivationRanges = Mapping[str, tuple[float, float]]

# Seven bits: without VNNI, a CPU adds pairs of products in 16 bits, which eight would overflow.
_MAX_QUANTIZED_WEIGHT = 63


def find_quantizable_inputs(graph: Graph) -> list[str]:
    """Return the distinct names of the values whose ranges `quantize_graph` needs."""
    input_names = (node.inputs[0] for node in graph.nodes if _is_quantizable(node, graph))
    return list(dict.fromkeys(input_names))


def quantize_graph(graph: Graph, ranges: ActivationRanges) -> Graph:
    """Return the graph with 8-bit dense convolutions.

    Args:
        graph: A result of `optimize_for_inference`.
        ranges: The range of each input. A layer whose input has none stays in floating point.
    """
    quantized = replace(graph.copy(), nodes=[])
    quantized_inputs: dict[str, str] = {}
    for node in graph.nodes:
        input_name = node.inputs[0]
        if _is_quantizable(node, graph) and input_name in ranges:
            if input_name not in quantized_inputs:
                quantized_inputs[input_name] = _quantize_activation(
                    quantized, input_name, *ranges[input_name]
                )
            _quantize_filters(quantized, node.inputs[1])
            node = replace(node, inputs=(quantized_inputs[input_name], *node.inputs[1:]))
        quantized.nodes.append(node)
    return quantized


def _is_quantizable(node: Node, graph: Graph) -> bool:
    """Exclude the first and the depthwise convolutions: they are cheap, and lose most accuracy."""
    filters = graph.weights.get(node.inputs[1]) if node.op_type == "Conv" else None
    return filters is not None and filters.ndim == 4 and filters.shape[1] > 3


def _quantize_activation(graph: Graph, name: str, minimum: float, maximum: float) -> str:
    """Add asymmetric per-tensor quantisation of a value, and return the dequantised name."""
    minimum = min(minimum, 0)
    maximum = max(maximum, 1e-6)
    scale = np.array((maximum - minimum) / 255, np.float32)
    zero_point = np.array(round(-minimum / float(scale)), np.uint8)
    integers = graph.add_node("QuantizeLinear", f"{name}:uint8", name, scale, zero_point)
    return graph.add_node("DequantizeLinear", f"{name}:rounded", integers, scale, zero_point)


def _quantize_filters(graph: Graph, name: str) -> None:
    """Replace the weight `name` with the dequantisation of symmetric per-filter integers."""
    filters = graph.weights.pop(name)
    scales = abs(filters).max((1, 2, 3)).clip(1e-12) / _MAX_QUANTIZED_WEIGHT
    integers = (filters / scales[:, None, None, None]).round().astype(np.int8)
    zero_points = np.zeros(len(scales), np.int8)
    graph.add_node("DequantizeLinear", name, integers, scales, zero_points, axis=0)
