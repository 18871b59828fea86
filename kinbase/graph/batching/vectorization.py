"""Convert a graph for one image to a graph for any number, as `vmap` converts a function.

A value that has the shape (A, B, ...) for one image gets the shape (N·A, B, ...) for N images.
Nodes that treat the entries of the first axis independently, which most do, stay as they are. Any
other node gets its inputs as (N, A, B, ...), and its axes are shifted by one.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from string import ascii_letters

import numpy as np

from kinbase.graph import Graph, Node, Shapes
from kinbase.graph.batching.axes import (
    AXES_INPUT_INDICES,
    DEFAULT_AXES,
    RESHAPING_OPERATORS,
    get_axes,
    get_permutation,
    parse_einsum,
)
from kinbase.graph.formats.onnx_operators import BROADCASTING_OPERATORS


def vectorize_graph(graph: Graph, shapes: Shapes) -> Graph:
    """Return a graph that computes for each image of a batch what `graph` computes for one.

    Args:
        graph: A graph with one output and without shape arithmetic.
        shapes: The shapes of all its values and weights, for one image.
    """
    vectorizer = _Vectorizer(graph, shapes)
    for node in graph.nodes:
        vectorizer.add_node(node)
    vectorized = vectorizer.graph
    vectorized.interleaved_names = frozenset(
        node.output for node in graph.nodes if shapes[node.output][:1] != (1,)
    )
    [output] = graph.output_names
    if output in vectorized.interleaved_names:
        row_shape = _make_batch_shape([math.prod(shapes[output])])
        output = vectorized.add_node("Reshape", f"{output}:embedding", output, row_shape)
    return vectorized.extract_subgraph(graph.input_name, [output])


def _make_batch_shape(trailing_sizes: Sequence[int]) -> np.ndarray:
    return np.array([-1, *trailing_sizes], np.int64)


class _Vectorizer:
    """Adds the batched form of each node to `graph`."""

    def __init__(self, source: Graph, shapes: Shapes) -> None:
        self.graph = replace(source.copy(), nodes=[])
        self._shapes = shapes

    def add_node(self, node: Node) -> None:
        """Add `node` itself if it treats rows independently, and otherwise an equivalent."""
        if node.op_type in RESHAPING_OPERATORS:
            self._add_reshape(node)
        elif node.op_type in (*BROADCASTING_OPERATORS, "MatMul"):
            self._add_broadcast(node)
        elif node.op_type == "Concat":
            self._add_concat(node)
        elif node.op_type == "Einsum":
            self._add_einsum(node)
        elif node.op_type == "Expand":
            self._add_expand(node)
        elif shifted_node := self._shift_axes(node):
            self._add_unmerged(shifted_node)
        else:
            self.graph.nodes.append(node)

    def _is_batched(self, name: str) -> bool:
        return bool(name) and name not in self.graph.weights

    def _add_reshape(self, node: Node) -> None:
        value = node.inputs[0]
        output_shape = self._shapes[node.output]
        if node.op_type == "Flatten" and node.attributes.get("axis", 1) > 0:
            self.graph.nodes.append(node)
            return
        self.graph.add_node("Reshape", node.output, value, _make_batch_shape(output_shape[1:]))

    def _add_broadcast(self, node: Node) -> None:
        shapes = {name: self._shapes[name] for name in node.inputs}
        output_shape = self._shapes[node.output]
        rank = max(map(len, shapes.values()))

        def is_aligned(name: str) -> bool:
            shape = shapes[name]
            if self._is_batched(name):
                return len(shape) == len(output_shape) and shape[:1] == output_shape[:1]
            return len(shape) < rank or shape[:1] == (1,)

        is_product = node.op_type == "MatMul"
        if is_product and rank <= 2:
            has_independent_rows = len(shapes[node.inputs[0]]) == 2
            has_independent_rows &= not self._is_batched(node.inputs[1])
        else:
            has_independent_rows = all(map(is_aligned, node.inputs))
        if has_independent_rows:
            self.graph.nodes.append(node)
            return
        if is_product:
            rank = max(rank, 2)
            if len(shapes[node.inputs[1]]) == 1:
                shapes[node.inputs[1]] += (1,)  # a vector on the right is a column
        padded_shapes = {name: (1,) * (rank - len(shape)) + shape for name, shape in shapes.items()}
        self._add_unmerged(node, padded_shapes)

    def _add_concat(self, node: Node) -> None:
        output_shape = self._shapes[node.output]
        [axis] = get_axes(self.graph, node, len(output_shape))
        constant_names = [name for name in node.inputs if not self._is_batched(name)]
        if axis and (output_shape[0] == 1 or not constant_names):
            self.graph.nodes.append(self._repeat_constants(node))
            return
        for name in constant_names:
            self.graph.weights[name] = self.graph.weights[name][None]
        shifted_node = self._unmerge_inputs(replace(node, attributes={"axis": axis + 1}), {})
        self._add_and_merge(self._repeat_constants(shifted_node))

    def _repeat_constants(self, concat: Node) -> Node:
        """Return `concat` with each constant, such as a class token, repeated for each image."""
        graph = self.graph
        batched_name = next(filter(self._is_batched, concat.inputs))
        inputs = []
        for name in concat.inputs:
            if not self._is_batched(name):
                batch_size = graph.add_node("Shape", f"{name}:batch", batched_name, end=1)
                other_sizes = np.ones(graph.weights[name].ndim - 1, np.int64)
                shape = graph.add_node("Concat", f"{name}:size", batch_size, other_sizes, axis=0)
                name = graph.add_node("Expand", f"{name}:repeated", name, shape)
            inputs.append(name)
        return replace(concat, inputs=tuple(inputs))

    def _add_einsum(self, node: Node) -> None:
        input_terms, output_term = parse_einsum(node, self._shapes)
        letter = next(letter for letter in ascii_letters if letter not in "".join(input_terms))
        terms = [
            letter + term if self._is_batched(name) else term
            for name, term in zip(node.inputs, input_terms, strict=True)
        ]
        equation = f"{','.join(terms)}->{letter}{output_term}"
        self._add_unmerged(replace(node, attributes={"equation": equation}))

    def _add_expand(self, node: Node) -> None:
        value, target_name = node.inputs
        shape = self._shapes[value]
        output_shape = self._shapes[node.output]
        self.graph.weights[target_name] = np.array([1, *output_shape], np.int64)
        self._add_unmerged(node, {value: (1,) * (len(output_shape) - len(shape)) + shape})

    def _shift_axes(self, node: Node) -> Node | None:
        """Return the node for an input with one more axis, or None if it leaves axis 0 alone."""
        weights = self.graph.weights
        rank = len(self._shapes[node.inputs[0]])
        if node.op_type == "Transpose":
            permutation = [axis + 1 for axis in get_permutation(node, rank)]
            if permutation[0] != 1:
                return replace(node, attributes={"perm": [0, *permutation]})
        elif node.op_type == "Pad":
            pads = weights[node.inputs[1]].reshape(2, rank)
            if pads[:, 0].any():
                weights[node.inputs[1]] = np.insert(pads, 0, 0, axis=1).ravel()
                return node
        elif node.op_type == "Tile":
            if weights[node.inputs[1]][0] != 1:
                weights[node.inputs[1]] = np.insert(weights[node.inputs[1]], 0, 1)
                return node
        elif node.op_type in DEFAULT_AXES:
            if get_axes(self.graph, node, rank) == [0]:
                return replace(node, attributes=node.attributes | {"axis": 1})
        elif node.op_type in AXES_INPUT_INDICES and 0 in (axes := get_axes(self.graph, node, rank)):
            shifted_axes = np.array(axes, np.int64) + 1
            if node.op_type == "CumSum":
                shifted_axes = shifted_axes.reshape(())
            axes_name = self.graph.add_weight(f"{node.output}:axes", shifted_axes)
            index = AXES_INPUT_INDICES[node.op_type]
            return replace(
                node, inputs=(*node.inputs[:index], axes_name, *node.inputs[index + 1 :])
            )
        return None

    def _add_unmerged(self, node: Node, input_shapes: Shapes | None = None) -> None:
        """Add a node whose batched inputs and output have a separate first axis for the images."""
        self._add_and_merge(self._unmerge_inputs(node, input_shapes or {}))

    def _unmerge_inputs(self, node: Node, input_shapes: Shapes) -> Node:
        inputs = []
        for index, name in enumerate(node.inputs):
            if self._is_batched(name):
                shape = _make_batch_shape(input_shapes.get(name, self._shapes[name]))
                name = self.graph.add_node("Reshape", f"{node.output}:input{index}", name, shape)
            inputs.append(name)
        return replace(node, inputs=tuple(inputs))

    def _add_and_merge(self, node: Node) -> None:
        unmerged_name = f"{node.output}:unmerged"
        self.graph.nodes.append(replace(node, output=unmerged_name))
        merged_shape = _make_batch_shape(self._shapes[node.output][1:])
        self.graph.add_node("Reshape", node.output, unmerged_name, merged_shape)
