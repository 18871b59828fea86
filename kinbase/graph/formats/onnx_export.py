"""Convert a graph to an ONNX model with a dynamic batch size."""

import json

import onnx
from onnx import helper, numpy_helper

from kinbase.constants import CROP_SIZE
from kinbase.graph import Graph
from kinbase.graph.composition import prepend_preprocessing
from kinbase.graph.onnx_runtime import import_onnx_runtime, open_session
from kinbase.graph.preprocessing import RAW_PIXELS, Preprocessing
from kinbase.graph.verification import GraphFunction, verify_graph

OPSET_VERSION = 20
_IR_VERSION = 9

PRODUCER_NAME = "kinbase"
# Keys of the model's `metadata_props`.
FROZEN_WEIGHTS_KEY = "kinbase.fixed"
INPUT_SCALING_KEY = "kinbase.input"
MXNET_SYMBOL_KEY = "kinbase.mxnet_symbol"
_TRAINING_NOTE_KEY = "kinbase.training"


def graph_to_onnx(
    graph: Graph, height: int | str, width: int | str, metadata: dict[str, str] | None = None
) -> onnx.ModelProto:
    """Return `graph` as an ONNX model, from which `graph_from_onnx` restores it.

    Args:
        graph: The network.
        height: The input height in pixels, or the name of a dynamic dimension.
        width: The input width, likewise.
        metadata: Additional entries for the model's `metadata_props`.
    """
    # insightface infers the input scaling from node names that start with Sub and Mul.
    nodes = [
        helper.make_node(
            node.op_type, node.inputs, [node.output], f"{node.op_type}_{index}", **node.attributes
        )
        for index, node in enumerate(graph.nodes)
    ]
    float_type = onnx.TensorProto.FLOAT
    input_shape: list[int | str] = ["batch", 3, height, width]
    inputs = [helper.make_tensor_value_info(graph.input_name, float_type, input_shape)]
    outputs = [
        helper.make_tensor_value_info(name, float_type, ["batch", "size"])
        for name in graph.output_names
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "kinbase", inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET_VERSION)],
        ir_version=_IR_VERSION,
        producer_name=PRODUCER_NAME,
    )
    model.graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in graph.weights.items()
    )
    properties = {FROZEN_WEIGHTS_KEY: json.dumps(sorted(graph.frozen_weight_names))}
    properties |= metadata or {}
    if graph.mxnet_symbol:
        properties[MXNET_SYMBOL_KEY] = graph.mxnet_symbol
    helper.set_model_props(model, properties)
    return model


def serialize_for_inference(graph: Graph, height: int | str, width: int | str) -> bytes:
    """Return `graph` as a serialised ONNX model whose outputs may have any shape and type."""
    model = graph_to_onnx(graph, height, width)
    for output in model.graph.output:
        output.ClearField("type")
    return bytes(model.SerializeToString())


def compile_on_onnx_runtime(graph: Graph, height: int, width: int) -> GraphFunction:
    """Return a function that runs the export of `graph` on ONNX Runtime."""
    session = open_session(serialize_for_inference(graph, height, width), optimize=False)
    return lambda images: session.run(None, {graph.input_name: images})


def graph_to_standalone_onnx(
    graph: Graph, preprocessing: Preprocessing, training_note: str
) -> onnx.ModelProto:
    """Return an ONNX model that includes `preprocessing`, and so takes RGB crops in [0, 255].

    Args:
        graph: The network.
        preprocessing: The input that `graph` expects.
        training_note: The serialised record of the training faces, stored as metadata.

    Raises:
        UnsupportedModelError: The export of an imported graph differs from the graph's source.
    """
    runtime_version = import_onnx_runtime().__version__
    verify_graph(graph, "kinbase's export", runtime_version, compile_on_onnx_runtime)
    width = CROP_SIZE if preprocessing.is_narrow else preprocessing.width
    metadata = {INPUT_SCALING_KEY: str(RAW_PIXELS), _TRAINING_NOTE_KEY: training_note}
    standalone_graph = prepend_preprocessing(graph, preprocessing)
    return graph_to_onnx(standalone_graph, preprocessing.height, width, metadata)
