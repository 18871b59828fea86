"""Partition any network into blocks, so that a recipe can count them in every backbone."""

from typing import NamedTuple

import numpy as np

from kinbase.graph import Graph

_ACTIVATIONS = {"PRelu", "Relu", "LeakyRelu", "Clip", "HardSwish", "Gelu"}
_CHANNEL_PRESERVING = {*_ACTIVATIONS, "Add", "Mul", "BatchNormalization", "Identity", "MaxPool"}


class Block(NamedTuple):
    """The end of a block. Stored hashes depend on the order of the fields.

    Attributes:
        output: The name of the block's output value.
        channel_count: The number of channels of that value.
        is_token_sequence: Whether the channel axis is last, as in a transformer, and not second.
    """

    output: str
    channel_count: int
    is_token_sequence: bool = False


def find_blocks(graph: Graph) -> list[Block]:
    """Return, in order, the activations and residual sums that no skip connection bypasses.

    These end each unit of a ResNet, each depthwise-separable pair of a MobileNet, and each
    attention and each feed-forward layer of a transformer.
    """
    last_use_indices = {
        name: index for index, node in enumerate(graph.nodes) for name in node.inputs
    }
    candidates = _find_transformer_candidates(graph) | _find_convolutional_candidates(graph)
    blocks: list[Block] = []
    skip_end_index = last_use_indices.get(graph.input_name, 0)
    for index, node in enumerate(graph.nodes):
        can_cut = skip_end_index <= index and node.output not in graph.interleaved_names
        if can_cut and node.output in candidates:
            if blocks and blocks[-1].output == node.inputs[0] and node.op_type in _ACTIVATIONS:
                blocks.pop()  # a residual sum and its activation are one block
            blocks.append(candidates[node.output])
        skip_end_index = max(skip_end_index, last_use_indices.get(node.output, 0))
    return blocks


def add_channel_means(graph: Graph, block: Block, output: str) -> str:
    """Add nodes to `graph` that average `block` over its positions or tokens.

    Returns:
        `output`, the name of the (N, C) result.
    """
    if not block.is_token_sequence:
        pooled = graph.add_node("GlobalAveragePool", f"{output}:maps", block.output)
        return graph.add_node("Flatten", output, pooled)
    shape = np.array([0, -1, block.channel_count], np.int64)
    tokens = graph.add_node("Reshape", f"{output}:rows", block.output, shape)
    return graph.add_node("ReduceMean", output, tokens, np.array([1], np.int64), keepdims=0)


def _find_convolutional_candidates(graph: Graph) -> dict[str, Block]:
    """Return the sums and activations of feature maps, except inside a depthwise-separable pair."""
    channel_counts: dict[str, int] = {}
    depthwise_values: set[str] = set()
    candidates = {}
    for node in graph.nodes:
        first_input = node.inputs[0]
        # In a ConvNeXt, only the shortcut is known to be a feature map: the branch is transposed.
        known_counts = [channel_counts[name] for name in node.inputs if name in channel_counts]
        is_sum = node.op_type == "Add" and graph.weights.keys().isdisjoint(node.inputs)
        is_residual_sum = is_sum and bool(known_counts)
        filters = graph.weights.get(node.inputs[1]) if node.op_type == "Conv" else None
        if filters is not None:
            filter_count, channels_per_filter = filters.shape[:2]
            channel_counts[first_input] = channels_per_filter * node.attributes.get("group", 1)
            channel_counts[node.output] = filter_count
            if channels_per_filter == 1:
                depthwise_values.add(node.output)
        elif is_residual_sum:
            channel_counts[node.output] = max(known_counts)
        elif node.op_type in _CHANNEL_PRESERVING and first_input in channel_counts:
            channel_counts[node.output] = channel_counts[first_input]
            if first_input in depthwise_values:
                depthwise_values.add(node.output)
        can_end_block = node.output in channel_counts and node.output not in depthwise_values
        if can_end_block and (is_residual_sum or node.op_type in _ACTIVATIONS):
            candidates[node.output] = Block(node.output, channel_counts[node.output])
    return candidates


def _find_transformer_candidates(graph: Graph) -> dict[str, Block]:
    """Return the residual sums of token sequences."""
    channel_counts: dict[str, int] = {}
    candidates = {}
    for node in graph.nodes:
        computed_inputs = [name for name in node.inputs if name and name not in graph.weights]
        input_counts = [channel_counts[name] for name in computed_inputs if name in channel_counts]
        if node.op_type == "MatMul" and node.inputs[1] in graph.weights:
            channel_counts[node.output] = graph.weights[node.inputs[1]].shape[-1]
        elif node.op_type in ("Add", "Mul", "Identity", "Dropout") and input_counts:
            channel_count = input_counts[0]
            channel_counts[node.output] = channel_count
            if node.op_type == "Add" and len(computed_inputs) == 2:
                candidates[node.output] = Block(node.output, channel_count, is_token_sequence=True)
    return candidates
