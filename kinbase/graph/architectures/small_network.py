"""A small untrained face network, for the demo and the tests."""

import numpy as np

from kinbase.graph import Graph

# Input channels, output channels, kernel size and stride.
_CONVOLUTIONS = ((3, 16, 4, 4), (16, 32, 3, 2), (32, 32, 3, 2))
_FEATURE_COUNT = 32 * 7 * 7
_EMBEDDING_SIZE = 64


def build_small_network(seed: int = 0) -> Graph:
    """Return three random convolutions and a linear layer that take RGB crops in [0, 255]."""
    rng = np.random.default_rng(seed)

    def initialize_layer(output_count: int, *filter_shape: int) -> tuple[np.ndarray, np.ndarray]:
        weight = rng.normal(0, np.prod(filter_shape) ** -0.5, (output_count, *filter_shape))
        return weight.astype(np.float32), np.zeros(output_count, np.float32)

    graph = Graph("data")
    features = graph.add_node("Sub", "centred", graph.input_name, np.array(127.5, np.float32))
    features = graph.add_node("Mul", "scaled", features, np.array(1 / 128, np.float32))
    for index, (in_channels, out_channels, kernel_size, stride) in enumerate(_CONVOLUTIONS):
        filters, bias = initialize_layer(out_channels, in_channels, kernel_size, kernel_size)
        pads = [kernel_size % 2] * 4
        features = graph.add_node(
            "Conv", f"conv{index}", features, filters, bias, strides=[stride] * 2, pads=pads
        )
        slopes = np.full((out_channels, 1, 1), 0.25, np.float32)
        features = graph.add_node("PRelu", f"prelu{index}", features, slopes)
    features = graph.add_node("Flatten", "flat", features)
    matrix, bias = initialize_layer(_EMBEDDING_SIZE, _FEATURE_COUNT)
    graph.output_names = [graph.add_node("Gemm", "embedding", features, matrix, bias, transB=1)]
    return graph
