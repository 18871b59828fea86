"""MTCNN's three stages, with the state dict keys of timesler/facenet-pytorch.

Each graph gives two class probabilities, of which the second is a face's, and four box offsets.
"""

from kinbase.graph import Graph
from kinbase.graph.architectures.builder import GraphBuilder


def build_pnet(builder: GraphBuilder) -> Graph:
    """Return the proposal network, whose output maps have a cell for each 12×12 window."""
    features = _add_convolutions(builder, pool_sizes=[2])
    logits, box_offsets = (builder.add_conv(features, key) for key in ("conv4_1", "conv4_2"))
    return builder.build_graph(builder.add_node("Softmax", logits, axis=1), box_offsets)


def build_rnet(builder: GraphBuilder) -> Graph:
    """Return the refinement network, which takes 24×24 patches."""
    features = _add_convolutions(builder, pool_sizes=[3, 3])
    return _add_dense_layers(builder, features, layer_number=4, output_count=2)


def build_onet(builder: GraphBuilder) -> Graph:
    """Return the output network, which takes 48×48 patches. It adds five x, and then five y."""
    features = _add_convolutions(builder, pool_sizes=[3, 3, 2])
    return _add_dense_layers(builder, features, layer_number=5, output_count=3)


def _add_convolutions(builder: GraphBuilder, pool_sizes: list[int]) -> str:
    """Add at least three unpadded convolutions. Pooling follows the first `len(pool_sizes)`."""
    features = builder.input_name
    for index in range(max(3, len(pool_sizes) + 1)):
        features = builder.add_conv(features, f"conv{index + 1}", padded=False)
        features = builder.add_prelu(features, f"prelu{index + 1}")
        if index < len(pool_sizes):
            features = builder.add_max_pool(features, pool_sizes[index], ceil_mode=True)
    return features


def _add_dense_layers(
    builder: GraphBuilder, features: str, layer_number: int, output_count: int
) -> Graph:
    # The weights come from MATLAB, which flattens maps as (width, height, channels).
    features = builder.add_node("Transpose", features, perm=[0, 3, 2, 1])
    features = builder.add_linear(features, f"dense{layer_number}")
    features = builder.add_prelu(features, f"prelu{layer_number}")
    logits, *offsets = (
        builder.add_linear(features, f"dense{layer_number + 1}_{index + 1}")
        for index in range(output_count)
    )
    return builder.build_graph(builder.add_node("Softmax", logits, axis=1), *offsets)
