"""Convert a graph for a fixed batch of several images to a graph for one.

The batch is traced through the graph as one factor of one axis of each value: attention, for
example, merges it with the heads.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kinbase.errors import UnsupportedModelError
from kinbase.graph import Graph, Node, Shapes
from kinbase.graph.batching.axes import (
    RESHAPING_OPERATORS,
    get_axes,
    get_permutation,
    parse_einsum,
)
from kinbase.graph.formats.onnx_operators import BROADCASTING_OPERATORS, REDUCTION_OPERATORS


class _BatchAxis(NamedTuple):
    """Along `axis`, index `i` belongs to image `i // stride % batch_size`."""

    axis: int
    stride: int


def reduce_to_single_image(graph: Graph, shapes: Shapes, model_name: object) -> Graph:
    """Return a graph that computes for one image what `graph` computes for its first image.

    Args:
        graph: A graph without shape arithmetic.
        shapes: The shapes of all its values and weights.
        model_name: The path or name that error messages show.

    Raises:
        UnsupportedModelError: A node combines different images.
    """
    reducer = _BatchReducer(graph, shapes)
    for node in graph.nodes:
        if not reducer.try_add_node(node):
            raise UnsupportedModelError(
                f"{model_name} mixes the images of a batch in its {node.op_type} {node.output}: "
                "an embedding must depend on one image only."
            )
    return reducer.graph.extract_subgraph(graph.input_name, graph.output_names)


class _BatchReducer:
    """Copies nodes to `graph`, and removes the batch size from their constants."""

    def __init__(self, source: Graph, shapes: Shapes) -> None:
        self.graph = replace(source.copy(), nodes=[])
        self._shapes = shapes
        self._batch_size = shapes[source.input_name][0]
        self._batch_axes = {source.input_name: _BatchAxis(0, 1)}

    def try_add_node(self, node: Node) -> bool:
        """Add `node`, and return whether its output has a separate part for each image."""
        value = next((name for name in node.inputs if name in self._batch_axes), None)
        if value is None:
            self.graph.nodes.append(node)
            return True
        batch_axis = self._trace_batch_axis(node, value)
        output_shape = list(self._shapes[node.output])
        if batch_axis is None or not 0 <= batch_axis.axis < len(output_shape):
            return False
        if output_shape[batch_axis.axis] % (batch_axis.stride * self._batch_size):
            return False
        self._batch_axes[node.output] = batch_axis

        output_shape[batch_axis.axis] //= self._batch_size
        if node.op_type in ("Expand", "Reshape"):
            self.graph.weights[node.inputs[1]] = np.array(output_shape, np.int64)
        for name, axis in self._find_repeated_constants(node, batch_axis.axis):
            self._keep_first_image(name, _BatchAxis(axis, batch_axis.stride))
        self.graph.nodes.append(node)
        return True

    def _trace_batch_axis(self, node: Node, value: str) -> _BatchAxis | None:
        """Return the batch axis of the node's output, given that of its input `value`."""
        axis, stride = self._batch_axes[value]
        shape = self._shapes[value]
        output_shape = self._shapes[node.output]
        if node.op_type in RESHAPING_OPERATORS:
            return self._find_flat_stride(output_shape, stride * math.prod(shape[axis + 1 :]))
        if node.op_type == "Transpose":
            return _BatchAxis(get_permutation(node, len(shape)).index(axis), stride)
        if node.op_type == "Einsum":
            input_terms, output_term = parse_einsum(node, self._shapes)
            return _BatchAxis(output_term.find(input_terms[node.inputs.index(value)][axis]), stride)
        if node.op_type in REDUCTION_OPERATORS and len(output_shape) < len(shape):
            axes = get_axes(self.graph, node, len(shape))
            removed_count = sum(reduced_axis < axis for reduced_axis in axes)
            return None if axis in axes else _BatchAxis(axis - removed_count, stride)
        if node.op_type == "Gather":
            [gathered_axis] = get_axes(self.graph, node, len(shape))
            if axis == gathered_axis:
                return self._reduce_indices(node.inputs[1], _BatchAxis(axis, stride))
            if axis < gathered_axis:
                return _BatchAxis(axis, stride)
        if node.op_type == "MatMul" and len(output_shape) < len(shape):
            return _BatchAxis(axis, stride)
        return _BatchAxis(axis + len(output_shape) - len(shape), stride)

    def _find_flat_stride(self, shape: tuple[int, ...], flat_stride: int) -> _BatchAxis | None:
        """Return the batch axis of a value whose images are `flat_stride` elements apart."""
        for axis in reversed(range(len(shape))):
            if math.prod(shape[axis:]) >= flat_stride * self._batch_size:
                stride, remainder = divmod(flat_stride, math.prod(shape[axis + 1 :]))
                return None if remainder else _BatchAxis(axis, stride)
        return None

    def _reduce_indices(self, name: str, input_axis: _BatchAxis) -> _BatchAxis | None:
        """Keep the first image's indices of a Gather along the batch axis, as in `as_strided`."""
        indices = self.graph.weights.get(name)
        if indices is None:
            return None
        periods, offsets = np.divmod(indices, input_axis.stride * self._batch_size)
        image_indices = offsets // input_axis.stride
        if not image_indices.any():
            return None
        flat_stride = int(np.flatnonzero(image_indices)[0])
        index_axis = self._find_flat_stride(indices.shape, flat_stride) if flat_stride else None
        if index_axis is None:
            return None
        self.graph.weights[name] = periods * input_axis.stride + offsets % input_axis.stride
        self._keep_first_image(name, index_axis)
        return _BatchAxis(input_axis.axis + index_axis.axis, index_axis.stride)

    def _find_repeated_constants(self, node: Node, output_axis: int) -> list[tuple[str, int]]:
        """Return each constant that may have a copy for each image, and the axis of the copies."""
        rank = len(self._shapes[node.output])
        is_batched_product = node.op_type == "MatMul" and output_axis < rank - 2
        if node.op_type == "Einsum":
            input_terms, output_term = parse_einsum(node, self._shapes)
            axes = [term.find(output_term[output_axis]) for term in input_terms]
        elif node.op_type in (*BROADCASTING_OPERATORS, "Concat") or is_batched_product:
            axes = [output_axis - rank + len(self._shapes[name]) for name in node.inputs]
        else:
            return []
        return [
            (name, axis)
            for name, axis in zip(node.inputs, axes, strict=True)
            if name in self.graph.weights and axis >= 0
        ]

    def _keep_first_image(self, name: str, batch_axis: _BatchAxis) -> None:
        constant = self.graph.weights[name]
        image_indices = np.arange(constant.shape[batch_axis.axis]) // batch_axis.stride
        is_first_image = image_indices % self._batch_size == 0
        self.graph.weights[name] = constant.compress(is_first_image, batch_axis.axis)
