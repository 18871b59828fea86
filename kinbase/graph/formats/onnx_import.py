"""Convert an ONNX model, of any opset from 7, to a float32 graph with a dynamic batch size."""

import json
import math
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner, numpy_helper

from kinbase.errors import UnsupportedModelError, format_truncated_list
from kinbase.graph import Graph
from kinbase.graph.batching.single_image import reduce_to_single_image
from kinbase.graph.batching.vectorization import vectorize_graph
from kinbase.graph.formats.onnx_export import (
    FROZEN_WEIGHTS_KEY,
    INPUT_SCALING_KEY,
    MXNET_SYMBOL_KEY,
)
from kinbase.graph.formats.onnx_inputs import ImageInput
from kinbase.graph.formats.onnx_lowering import lower_operators
from kinbase.graph.formats.onnx_normalization import normalize_model
from kinbase.graph.formats.onnx_operators import (
    INLINED_OPERATORS,
    SUPPORTED_OPERATORS,
    pop_input_attributes,
    read_attributes,
)
from kinbase.graph.formats.onnx_shapes import (
    ShapeAnalysis,
    analyze_shapes,
    infer_graph_shapes,
    infer_types,
    read_element_types,
)
from kinbase.graph.preprocessing import Preprocessing, parse_input_scaling

_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_STANDARD_DOMAINS = ("", "ai.onnx")
# The operators that are not evaluated during import even if all their inputs are constant.
_UNFOLDABLE_PREFIXES = ("Bernoulli", "If", "Loop", "Multinomial", "Random", "Scan")


def read_declared_scaling(model: onnx.ModelProto) -> Preprocessing | None:
    """Return the input scaling that kinbase recorded in an exported model, or None."""
    text = _read_metadata(model).get(INPUT_SCALING_KEY)
    return parse_input_scaling(text) if text else None


def graph_from_onnx(model: onnx.ModelProto, model_name: object) -> tuple[Graph, ImageInput]:
    """Return the part of `model` that computes its embedding, and the input that `model` takes.

    Args:
        model: The model, which is modified.
        model_name: The path or name that error messages show.

    Raises:
        UnsupportedModelError: The model has an unsupported input or operator, or does not run.
        CorruptModelError: Its nodes form a cycle.
    """
    image_input = normalize_model(model, model_name)
    _inline_functions(model, image_input)
    element_types = read_element_types(_infer_types(model, image_input))
    _replace_cast_like(model, element_types)
    analysis = analyze_shapes(model, image_input, model_name)

    graph = _OnnxImporter(model, image_input, analysis, element_types).build_graph()
    opset_version = next(
        (entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS), 0
    )
    graph = lower_operators(graph, analysis.shapes, opset_version)
    _check_operators(graph, model, model_name)
    if analysis.batch_size:
        fixed_input = image_input._replace(batch_size=analysis.batch_size)
        graph = _make_batch_size_dynamic(graph, fixed_input, model_name)
    return graph, image_input


def _read_metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def _infer_types(model: onnx.ModelProto, image_input: ImageInput) -> onnx.ModelProto:
    input_shape = image_input._replace(batch_size=image_input.batch_size or 2).shape
    return infer_types(model, image_input.name, input_shape)


def _inline_functions(model: onnx.ModelProto, image_input: ImageInput) -> None:
    """Replace calls of the model's own functions and of `INLINED_OPERATORS` with their bodies."""
    if not model.functions and INLINED_OPERATORS.isdisjoint(n.op_type for n in model.graph.node):
        return
    typed_model = _infer_types(model, image_input)  # some bodies depend on the input types
    typed_model.graph.output.extend(model.graph.output)
    function_ids = [("", op_type) for op_type in INLINED_OPERATORS]
    function_ids += [(function.domain, function.name) for function in model.functions]
    inlined = inliner.inline_selected_functions(
        typed_model, function_ids, inline_schema_functions=True
    )
    model.graph.ClearField("node")
    model.graph.node.extend(inlined.graph.node)
    model.ClearField("functions")


def _replace_cast_like(model: onnx.ModelProto, element_types: dict[str, int]) -> None:
    """Replace CastLike with Cast, so that a constant does not depend on the images."""
    for node in model.graph.node:
        if node.op_type == "CastLike" and node.input[1] in element_types:
            node.op_type = "Cast"
            node.attribute.append(helper.make_attribute("to", element_types[node.input.pop()]))


def _check_operators(graph: Graph, model: onnx.ModelProto, model_name: object) -> None:
    unsupported = {node.op_type for node in graph.nodes} - SUPPORTED_OPERATORS
    required_names = {name for node in graph.nodes for name in node.inputs}
    missing_names = required_names.union(graph.output_names) - {""} - graph.weights.keys()
    missing_names -= {node.output for node in graph.nodes}
    for node in model.graph.node:
        if not missing_names.isdisjoint(node.output):
            is_supported = node.op_type in SUPPORTED_OPERATORS
            unsupported.add(
                f"{node.op_type} with several outputs" if is_supported else node.op_type
            )
    if unsupported:
        raise UnsupportedModelError(
            f"{model_name} uses operators that kinbase cannot run: "
            f"{format_truncated_list(sorted(unsupported))}."
        )


def _make_batch_size_dynamic(graph: Graph, image_input: ImageInput, model_name: object) -> Graph:
    image_shape = (3, image_input.height, image_input.width)
    shapes = infer_graph_shapes(graph, (image_input.batch_size, *image_shape))
    for node in graph.nodes:
        if node.output not in shapes:
            raise UnsupportedModelError(
                f"{model_name} does not run: the inputs of its {node.op_type} {node.output} have "
                "shapes that do not match, or that depend on the pixels."
            )
    if image_input.batch_size > 1:
        graph = reduce_to_single_image(graph, shapes, model_name)
        shapes = infer_graph_shapes(graph, (1, *image_shape))
    return vectorize_graph(graph, shapes)


class _OnnxImporter:
    """The state of one conversion, which folds constants as it visits the sorted nodes."""

    def __init__(
        self,
        model: onnx.ModelProto,
        image_input: ImageInput,
        analysis: ShapeAnalysis,
        element_types: dict[str, int],
    ) -> None:
        self._model = model
        self._input = image_input
        self._analysis = analysis
        self._element_types = element_types
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        self._constants = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer
        }
        self._constants |= analysis.constants
        # The input of each Cast between float types, by output name. These nodes are dropped.
        self._aliases: dict[str, str] = {}
        metadata = _read_metadata(model)
        self._graph = Graph(
            image_input.name,
            frozen_weight_names=frozenset(json.loads(metadata.get(FROZEN_WEIGHTS_KEY, "[]"))),
            mxnet_symbol=metadata.get(MXNET_SYMBOL_KEY),
        )

    def build_graph(self) -> Graph:
        """Convert every node, and return the subgraph of the embedding."""
        if self._input.channels_last:
            self._graph.input_name = f"{self._input.name}:planes"
            self._graph.add_node(
                "Transpose", self._input.name, self._graph.input_name, perm=[0, 2, 3, 1]
            )
        for node in self._model.graph.node:
            self._import_node(node)
        embedding_name = self._model.graph.output[0].name
        embedding_name = self._aliases.get(embedding_name, embedding_name)
        graph = self._graph.extract_subgraph(self._graph.input_name, [embedding_name])
        value_names = {node.output for node in graph.nodes}
        return replace(graph, interleaved_names=self._analysis.interleaved_names & value_names)

    def _import_node(self, node: onnx.NodeProto) -> None:
        op_type = node.op_type
        output = node.output[0]
        if node.domain not in _STANDARD_DOMAINS and op_type != "Gelu":
            op_type = f"{node.domain}.{op_type}"
        elif output in self._constants or self._try_fold_node(node):
            return

        attributes = read_attributes(node)
        input_names = [self._aliases.get(name, name) for name in node.input]
        while input_names and not input_names[-1]:
            input_names.pop()
        if op_type == "Cast" and attributes["to"] in _FLOAT_TYPES:
            if self._element_types.get(input_names[0]) in _FLOAT_TYPES:
                self._aliases[output] = input_names[0]
                return
            attributes["to"] = TensorProto.FLOAT

        if op_type == "Split" and node.input[0] in self._analysis.shapes:
            self._import_split(node, attributes)
        else:
            inputs = [self._import_input(name) for name in input_names]
            inputs += pop_input_attributes(op_type, attributes)
            self._graph.add_node(op_type, output, *inputs, **attributes)

    def _try_fold_node(self, node: onnx.NodeProto) -> bool:
        """Evaluate a node if all its inputs are constant, and return whether that succeeded."""
        if node.op_type.startswith(_UNFOLDABLE_PREFIXES):
            return False
        if not all(name in self._constants for name in node.input if name):
            return False
        feeds = {name: self._constants[name] for name in node.input if name}
        if node.op_type == "Identity":
            self._constants[node.output[0]] = feeds[node.input[0]]
            return True
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            self._constants[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            return True
        from onnx.reference import ReferenceEvaluator

        output_names = [name for name in node.output if name]
        inputs = [helper.make_empty_tensor_value_info(name) for name in feeds]
        outputs = [helper.make_empty_tensor_value_info(name) for name in output_names]
        graph = helper.make_graph([node], "", inputs, outputs)
        try:
            results: Any = ReferenceEvaluator(graph, opsets=self._opsets).run(None, feeds)
        except Exception:  # the evaluator raises many types; the node is then run or refused
            return False
        self._constants.update(zip(output_names, map(np.asarray, results), strict=True))
        return True

    def _import_input(self, name: str) -> str | np.ndarray:
        """Return the argument of `Graph.add_node` for an input. A constant becomes a weight."""
        if name not in self._constants:
            return name
        constant = self._constants[name]
        if constant.dtype.kind not in "iub":
            constant = constant.astype(np.float32, copy=False)
        if name in self._graph.weights:
            # Exporters store equal weights once, but training must update them independently.
            return constant
        self._graph.weights[name] = constant
        return name

    def _import_split(self, node: onnx.NodeProto, attributes: dict[str, Any]) -> None:
        """Add one Slice for each part, since a graph's node has only one output."""
        value = self._aliases.get(node.input[0], node.input[0])
        axis = attributes.get("axis", 0)
        part_sizes = self._constants.get(node.input[-1], attributes.get("split"))
        if part_sizes is None:
            length = self._analysis.shapes[node.input[0]][axis]
            part_sizes = [math.ceil(length / len(node.output))] * len(node.output)
        bounds = pairwise(accumulate(part_sizes, initial=0))
        for output, (start, end) in zip(node.output, bounds, strict=True):
            self._graph.add_node(
                "Slice", output, value, *np.array([[start], [end], [axis]], np.int64)
            )
