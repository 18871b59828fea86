"""Repair what exporters get wrong, so that a model is valid ONNX with only its embedding as output.

The import and its verification both start from the result, so no repair may alter what a valid
model computes for inference.
"""

import heapq
from graphlib import CycleError, TopologicalSorter

import onnx

from kinbase.errors import CorruptModelError
from kinbase.graph.formats.onnx_inputs import ImageInput, get_image_input
from kinbase.graph.formats.onnx_shapes import infer_types, read_shapes

_MIN_IR_VERSION = 4  # earlier versions require each weight to be listed as an input


def normalize_model(model: onnx.ModelProto, model_name: object) -> ImageInput:
    """Repair `model` in place, and return its input.

    Raises:
        UnsupportedModelError: The input is not one batch of three-channel images.
        CorruptModelError: The nodes form a cycle.
    """
    image_input = get_image_input(model, model_name)
    _sort_nodes(model, model_name)
    _remove_declarations(model, image_input.name)
    _repair_per_channel_parameters(model, image_input)
    for node in model.graph.node:
        if node.op_type == "Dropout":
            del node.input[2:]  # the training mode
    return image_input


def _sort_nodes(model: onnx.ModelProto, model_name: object) -> None:
    """Sort the nodes topologically in place. The sort is stable: a valid order is unchanged."""
    nodes = list(model.graph.node)
    producer_indices = {
        name: index for index, node in enumerate(nodes) for name in node.output if name
    }
    dependencies = {
        index: [producer_indices[name] for name in node.input if name in producer_indices]
        for index, node in enumerate(nodes)
    }
    sorter = TopologicalSorter(dependencies)
    try:
        sorter.prepare()
    except CycleError:
        raise CorruptModelError(f"{model_name} is damaged: its nodes form a cycle.") from None
    ready_indices: list[int] = []
    order = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready_indices, index)
        order.append(heapq.heappop(ready_indices))
        sorter.done(order[-1])
    if order != sorted(order):
        model.graph.ClearField("node")
        model.graph.node.extend(nodes[index] for index in order)


def _remove_declarations(model: onnx.ModelProto, input_name: str) -> None:
    """Keep only the image input and the embedding, and no declared shapes, which may be stale.

    The embedding is the first 2-D output, since a model may also output tokens or feature maps.
    """
    graph = model.graph
    image_input = next(value for value in graph.input if value.name == input_name)
    matrices = (value for value in graph.output if len(value.type.tensor_type.shape.dim) == 2)
    embedding_name = next(matrices, graph.output[0]).name
    for field_name in ("input", "output", "value_info"):
        graph.ClearField(field_name)
    graph.input.append(image_input)
    graph.output.append(onnx.helper.make_empty_tensor_value_info(embedding_name))
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)


def _repair_per_channel_parameters(model: onnx.ModelProto, image_input: ImageInput) -> None:
    """Correct the BatchNorm and PRelu nodes of MXNet's exporter, if it wrote the model.

    It sets `spatial=0` although the parameters are per channel. It stores slopes as (C,), which
    ONNX broadcasts along the width.
    """
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    vector_nodes = [
        node
        for node in model.graph.node
        if node.op_type in ("BatchNormalization", "PRelu")
        and node.input[1] in weights
        and len(weights[node.input[1]].dims) == 1
    ]
    is_mxnet_export = False
    for node in vector_nodes:
        for attribute in node.attribute:
            if attribute.name == "spatial" and not attribute.i:
                attribute.i = 1
                is_mxnet_export = True

    prelu_nodes = [node for node in vector_nodes if node.op_type == "PRelu"]
    if not prelu_nodes:
        return
    input_shape = image_input._replace(batch_size=image_input.batch_size or 1).shape
    shapes = read_shapes(infer_types(model, image_input.name, input_shape))
    channel_slopes = {}
    for node in prelu_nodes:
        shape = shapes.get(node.input[0], ())
        slope = weights[node.input[1]]
        if len(shape) == 4 and shape[1] == slope.dims[0] > 1:
            channel_slopes[slope.name] = slope
            is_mxnet_export |= shape[3] != shape[1]
    if is_mxnet_export:
        for slope in channel_slopes.values():
            slope.dims.extend([1, 1])
