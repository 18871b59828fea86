"""Determine the shape of each value of an ONNX model, and constant-fold its shape arithmetic.

Static inference is enough for most convolutional networks. An exported transformer computes its
shapes, and even resizes its position embedding, on every run. Running it once on ONNX Runtime, at a
fixed batch size, turns all those values into constants.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from kinbase.errors import UnsupportedModelError
from kinbase.graph import Graph, Shapes
from kinbase.graph.formats.onnx_export import PRODUCER_NAME, graph_to_onnx
from kinbase.graph.formats.onnx_inputs import ImageInput
from kinbase.graph.onnx_runtime import open_session

_DYNAMIC_BATCH_SIZES = (2, 3)
_MAX_SHAPE_CONSTANT_SIZE = 64  # larger constants are weights, whose values inference never reads
# The operators of `x.view(x.size(0), -1)`, which are cheaper to keep than to fold.
_FLATTENING_OPERATORS = {"Shape", "Gather", "Unsqueeze", "Concat"}


@dataclass(frozen=True)
class ShapeAnalysis:
    """What is known about a model's values before it sees an image.

    Attributes:
        batch_size: The only batch size that the model accepts, or 0 if it accepts any.
        shapes: The shape of each value, at that batch size or at 2.
        interleaved_names: The values whose first axis does not index the images.
        constants: The values that depend only on the input's shape, by name.
    """

    batch_size: int
    shapes: Shapes
    interleaved_names: frozenset[str]
    constants: dict[str, np.ndarray]


def analyze_shapes(
    model: onnx.ModelProto, image_input: ImageInput, model_name: object
) -> ShapeAnalysis:
    """Analyse a model that `normalize_model` has processed.

    A model with a dynamic batch size is analysed as one for a single image if its shape arithmetic
    has to be folded, or if its constants have a batch size of 1.

    Raises:
        UnsupportedModelError: The model has shape arithmetic, and does not run.
    """
    batch_sizes = (image_input.batch_size,) if image_input.batch_size else _DYNAMIC_BATCH_SIZES
    inputs = [image_input._replace(batch_size=batch_size) for batch_size in batch_sizes]
    runs = [read_shapes(infer_types(model, probe.name, probe.shape)) for probe in inputs]
    # kinbase's own files are already folded, and must keep their nodes.
    is_folded = model.producer_name == PRODUCER_NAME
    derived_names = set() if is_folded else _find_shape_derived_values(model)
    if not image_input.batch_size:
        has_single_output_row = runs[0].get(model.graph.output[0].name, ())[:1] == (1,)
        if has_single_output_row or not _is_only_flattening(model, derived_names):
            return analyze_shapes(model, image_input._replace(batch_size=1), model_name)
        derived_names = set()

    constants: dict[str, np.ndarray] = {}
    if derived_names or not _is_inference_sufficient(model, runs[0]):
        try:
            runs, constants = _execute_probes(model, inputs, sorted(derived_names))
        except Exception as error:  # ONNX Runtime's errors have no common base class
            if derived_names:
                raise UnsupportedModelError(
                    f"{model_name} does not run: {str(error)[:300]}"
                ) from None

    interleaved_names = frozenset(
        name
        for batch_size, shapes in zip(batch_sizes, runs, strict=True)
        for name, shape in shapes.items()
        if shape[:1] != (batch_size,)
    )
    return ShapeAnalysis(image_input.batch_size, runs[0], interleaved_names, constants)


def infer_types(
    model: onnx.ModelProto,
    input_name: str,
    input_shape: Sequence[int],
    weight_inputs: Iterable[onnx.ValueInfoProto] = (),
) -> onnx.ModelProto:
    """Return a copy of `model` without its large weights, and with inferred `value_info`.

    Args:
        model: A model with topologically sorted nodes.
        input_name: The name of its image input, which is taken to be float32.
        input_shape: That input's shape.
        weight_inputs: The types of any weights that `model` lacks.
    """
    inputs = [helper.make_tensor_value_info(input_name, onnx.TensorProto.FLOAT, input_shape)]
    inputs += weight_inputs
    small_tensors = []
    for tensor in model.graph.initializer:
        inputs.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        if math.prod(tensor.dims) <= _MAX_SHAPE_CONSTANT_SIZE:
            small_tensors.append(tensor)
    graph = helper.make_graph(model.graph.node, "types", inputs, [], small_tensors)
    skeleton = helper.make_model(graph, opset_imports=model.opset_import, functions=model.functions)
    try:
        return onnx.shape_inference.infer_shapes(skeleton, data_prop=True)
    except onnx.shape_inference.InferenceError:
        return skeleton


def read_shapes(typed_model: onnx.ModelProto) -> Shapes:
    """Return the shapes that are fully known in a result of `infer_types`."""
    shapes = {}
    for value in (*typed_model.graph.input, *typed_model.graph.value_info):
        tensor_type = value.type.tensor_type
        dimensions = tensor_type.shape.dim
        if tensor_type.HasField("shape") and all(size.HasField("dim_value") for size in dimensions):
            shapes[value.name] = tuple(size.dim_value for size in dimensions)
    return shapes


def read_element_types(typed_model: onnx.ModelProto) -> dict[str, int]:
    """Return the `TensorProto.DataType` of the values in a result of `infer_types`."""
    values = (*typed_model.graph.input, *typed_model.graph.value_info)
    element_types = {value.name: value.type.tensor_type.elem_type for value in values}
    return {name: element_type for name, element_type in element_types.items() if element_type}


def infer_graph_shapes(graph: Graph, input_shape: Sequence[int]) -> Shapes:
    """Return the shapes of the values and weights of a graph without shape arithmetic."""
    small_weights = {}
    weight_inputs = []
    for name, array in graph.weights.items():
        if array.size <= _MAX_SHAPE_CONSTANT_SIZE:
            small_weights[name] = array
        else:
            element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            weight_inputs.append(helper.make_tensor_value_info(name, element_type, array.shape))
    height, width = input_shape[2:]
    model = graph_to_onnx(replace(graph, weights=small_weights), height, width)
    return read_shapes(infer_types(model, graph.input_name, input_shape, weight_inputs))


def _find_shape_derived_values(model: onnx.ModelProto) -> set[str]:
    """Return the values that depend on the input only by its shape."""
    constant_names = {"", *(tensor.name for tensor in model.graph.initializer)}
    derived_names: set[str] = set()
    for node in model.graph.node:
        if any(attribute.type == attribute.GRAPH for attribute in node.attribute):
            continue  # a subgraph also reads values that are not among the node's inputs
        if constant_names.issuperset(node.input):
            constant_names.update(node.output)
        elif node.op_type in ("Shape", "Size") or all(
            name in constant_names or name in derived_names for name in node.input
        ):
            derived_names.update(filter(None, node.output))
    return derived_names


def _is_only_flattening(model: onnx.ModelProto, derived_names: set[str]) -> bool:
    """Return whether the only shape arithmetic, if any, is one `x.view(x.size(0), -1)`.

    Anything more may read a shape far from where it is used, which prevents cutting the graph.
    """
    nodes = model.graph.node
    producers = [node for node in nodes if node.output[0] in derived_names]
    consumer_types = [
        node.op_type
        for node in nodes
        if node.output[0] not in derived_names and not derived_names.isdisjoint(node.input)
    ]
    return consumer_types in ([], ["Reshape"]) and all(
        node.op_type in _FLATTENING_OPERATORS and model.graph.input[0].name not in node.input
        for node in producers
    )


def _is_inference_sufficient(model: onnx.ModelProto, inferred_shapes: Shapes) -> bool:
    nodes = model.graph.node
    # Below opset 22, inference counts a last pooling window that no runtime computes.
    rounds_up = any(
        attribute.name == "ceil_mode" and attribute.i
        for node in nodes
        for attribute in node.attribute
    )
    return not rounds_up and all(node.output[0] in inferred_shapes for node in nodes)


def _execute_probes(
    model: onnx.ModelProto, inputs: list[ImageInput], derived_names: list[str]
) -> tuple[list[Shapes], dict[str, np.ndarray]]:
    """Return the shapes for each of `inputs`, and the first one's values of `derived_names`."""
    value_names = [inputs[0].name]
    value_names += [name for node in model.graph.node for name in node.output if name]
    # Of most operators, only the first output is used. Some runtimes do not compute the others.
    used_names = {name for node in model.graph.node for name in (*node.input, node.output[0])}
    shape_names = {name: f"{name}:shape" for name in value_names if name in used_names}
    output_names = [*derived_names, *shape_names.values()]
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.node.extend(
        helper.make_node("Shape", [name], [shape_name]) for name, shape_name in shape_names.items()
    )
    probe.graph.ClearField("output")
    probe.graph.output.extend(map(helper.make_empty_tensor_value_info, output_names))
    session = open_session(probe.SerializeToString(), optimize=False)

    results = []
    for image_input in inputs:
        images = np.zeros(image_input.shape, image_input.dtype)
        outputs = session.run(output_names, {image_input.name: images})
        results.append(dict(zip(output_names, outputs, strict=True)))
    runs = [
        {name: tuple(result[shape_name].tolist()) for name, shape_name in shape_names.items()}
        for result in results
    ]
    return runs, {name: results[0][name] for name in derived_names}
