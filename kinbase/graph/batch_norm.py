"""Fold BatchNorm into the preceding layer for inference, and unfold it for training."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kinbase.graph import Graph, Node

_DEFAULT_EPSILON = 1e-5


def optimize_for_inference(graph: Graph) -> Graph:
    """Return an equivalent graph without Dropout, and with BatchNorm folded into linear layers."""
    consumers = graph.get_consumers()
    optimized = graph.copy()
    producers: dict[str, Node] = {}
    for node in graph.nodes:
        previous = producers.get(node.inputs[0])
        if node.op_type == "Dropout":
            node = Node("Identity", node.inputs[:1], node.output)
        elif (
            node.op_type == "BatchNormalization"
            and previous is not None
            and len(consumers[previous.output]) == 1
            and previous.output not in graph.output_names
            and _is_linear_layer(previous, optimized)
        ):
            del producers[previous.output]
            node = _fold_batch_norm(optimized, previous, node)
        producers[node.output] = node
    optimized.nodes = list(producers.values())
    return optimized.extract_subgraph(optimized.input_name, optimized.output_names)


def find_folded_layers(graph: Graph) -> list[str]:
    """Return the output names of the layers into which a BatchNorm was probably folded.

    These are the linear layers that have a bias and no following BatchNorm. Layers on globally
    pooled values are excluded, except the output layer: squeeze-and-excitation gates never had one.
    """
    consumers = graph.get_consumers()
    pooled_values: set[str] = set()
    layer_outputs = []
    for node in graph.nodes:
        computed_inputs = [name for name in node.inputs if name and name not in graph.weights]
        is_pooling = node.op_type in ("GlobalAveragePool", "ReduceMean")
        if is_pooling or pooled_values.issuperset(computed_inputs):
            pooled_values.add(node.output)
        is_gate = node.output in pooled_values and node.output not in graph.output_names
        has_bias = len(node.inputs) == 3
        has_batch_norm = any(
            consumer.op_type == "BatchNormalization" for consumer in consumers[node.output]
        )
        if _is_linear_layer(node, graph) and has_bias and not has_batch_norm and not is_gate:
            layer_outputs.append(node.output)
    return layer_outputs


def unfold_batch_norm(graph: Graph, moments: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Graph:
    """Return an equivalent graph with a BatchNorm after each layer in `moments`.

    Args:
        graph: A graph whose BatchNorm layers were folded.
        moments: The per-channel mean and variance of each layer's output, by output name.
    """
    unfolded = replace(graph.copy(), nodes=[])
    for node in graph.nodes:
        if node.output not in moments:
            unfolded.nodes.append(node)
            continue
        mean, variance = moments[node.output]
        filter_scales = _compute_filter_scales(graph.weights[node.inputs[1]].reshape(len(mean), -1))
        layer_output = f"{node.output}:unnormalised"
        unfolded.nodes.append(
            _absorb_affine(unfolded, node, layer_output, filter_scales, -mean * filter_scales)
        )
        running_mean = np.zeros_like(mean)
        running_variance = variance * filter_scales**2
        gamma = np.sqrt(running_variance + _DEFAULT_EPSILON) / filter_scales
        parameters = [
            array.astype(np.float32) for array in (gamma, mean, running_mean, running_variance)
        ]
        unfolded.add_node(
            "BatchNormalization", node.output, layer_output, *parameters, epsilon=_DEFAULT_EPSILON
        )
    return unfolded


def freeze_output_scale(graph: Graph) -> Graph:
    """Return the graph with the scale of arcface_torch's last BatchNorm frozen, if it has one.

    arcface_torch keeps that scale at 1 during training, which an ONNX file cannot express.
    """
    scale_names = [node.inputs[1] for node in graph.nodes if node.op_type == "BatchNormalization"]
    frozen_names = {
        name
        for name in scale_names
        if name.endswith("features.weight") and (graph.weights[name] == 1).all()
    }
    return replace(graph, frozen_weight_names=graph.frozen_weight_names | frozen_names)


def _is_linear_layer(node: Node, graph: Graph) -> bool:
    """Return whether `node` is a Conv or an unscaled Gemm with one constant filter per row."""
    if not all(name in graph.weights for name in node.inputs[1:]):
        return False
    if node.op_type == "Gemm":
        attributes = node.attributes
        is_unscaled = attributes.get("alpha", 1) == attributes.get("beta", 1) == 1
        return bool(is_unscaled and attributes.get("transB") == 1)
    return node.op_type == "Conv"


def _fold_batch_norm(graph: Graph, layer: Node, batch_norm: Node) -> Node:
    """Return one node that computes `layer` and then `batch_norm`. Updates `graph.weights`."""
    gamma, beta, mean, variance = (graph.weights[name] for name in batch_norm.inputs[1:])
    epsilon = batch_norm.attributes.get("epsilon", _DEFAULT_EPSILON)
    scale = gamma / np.sqrt(variance.astype(float) + epsilon)
    return _absorb_affine(graph, layer, batch_norm.output, scale, beta - mean * scale)


def _absorb_affine(
    graph: Graph, layer: Node, output: str, scale: np.ndarray, shift: np.ndarray
) -> Node:
    """Return a node that computes `layer * scale + shift` as `output`. Updates `graph.weights`."""
    input_name, filters_name, *optional_bias = layer.inputs
    bias_name = optional_bias[0] if optional_bias else f"{filters_name}:bias"
    scale = scale.astype(np.float32)
    filters = graph.weights[filters_name]
    bias = graph.weights.get(bias_name, np.zeros_like(scale))
    graph.weights[filters_name] = filters * scale.reshape(-1, *[1] * (filters.ndim - 1))
    graph.weights[bias_name] = (bias * scale + shift).astype(np.float32)
    return replace(layer, inputs=(input_name, filters_name, bias_name), output=output)


def _compute_filter_scales(filters: np.ndarray) -> np.ndarray:
    """Return the factor that restores each filter's norm to that of a trained network.

    Before a BatchNorm, a filter's norm affects only its effective learning rate, which is
    proportional to 1/norm². Folding multiplies the norms severalfold, whereas training with weight
    decay leaves them near 0.11 × fan_in^¼ (measured in SFace). Dead filters get a factor of 1.

    Args:
        filters: Array of shape (output channels, fan-in).
    """
    target_norm = 0.11 * filters.shape[1] ** 0.25
    norms = np.linalg.norm(filters, axis=1)
    is_active = norms > 1e-6 * norms.max()
    return np.where(is_active, target_norm / np.where(is_active, norms, 1), 1)
