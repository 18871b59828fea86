"""VGG-Face, with the state dict keys of the Visual Geometry Group's `vgg_face_dag.pth`."""

import numpy as np

from kinbase.graph import Graph
from kinbase.graph.architectures.builder import GraphBuilder

_CONVOLUTIONS_PER_STAGE = (2, 2, 3, 3, 3)
_DROPOUT_RATIO = 0.5


def build_vgg_face(builder: GraphBuilder) -> Graph:
    """Return the network up to the ReLU after `fc7`, which is the input of its classifier."""
    features = builder.input_name
    for stage, layer_count in enumerate(_CONVOLUTIONS_PER_STAGE, 1):
        for layer_number in range(1, layer_count + 1):
            features = builder.add_conv(features, f"conv{stage}_{layer_number}")
            features = builder.add_node("Relu", features)
        features = builder.add_max_pool(features, 2)
    features = builder.add_node("Relu", builder.add_linear(features, "fc6"))
    features = builder.add_node("Dropout", features, np.array(_DROPOUT_RATIO, np.float32))
    return builder.build_graph(builder.add_node("Relu", builder.add_linear(features, "fc7")))
