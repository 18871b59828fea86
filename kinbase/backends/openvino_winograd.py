"""Rewrite a graph's wide 3×3 convolutions as Winograd's matrix products, for OpenVINO to run.

Between such convolutions, a feature map stays tiled: it is a matrix with a column for each channel,
whose rows are in the order (row in tile, column in tile, tile, image). Each transform is then a
product along a leading axis, and element-wise layers apply unchanged.

The result is only for OpenVINO, whose Gather returns zeros for an index that is out of range.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from kinbase.backends.winograd import (
    FILTER_TRANSFORM,
    INPUT_TRANSFORM,
    OUTPUT_TRANSFORM,
    SPECTRUM_SIZE,
    WINDOW_SIZE,
    compute_tiled_indices,
    compute_window_indices,
    is_winograd_faster,
)
from kinbase.graph import Graph, Node, Shapes
from kinbase.graph.formats.onnx_shapes import infer_graph_shapes

_ELEMENTWISE_OPERATORS = {"Add", "Identity", "LeakyRelu", "Mul", "PRelu", "Relu"}
_SWAPPED_AXES = [2, 3, 0, 1]  # between (N, C, H, W) and (H, W, N, C)
_OUT_OF_RANGE_INDEX = 1 << 30
_SMALL_BATCH_SIZE = 4  # the same graph runs every batch, so a layer must gain at this size
_MAX_PIXEL_COUNT = 80 * 80  # on a larger feature map, tiling costs as much as it saves
_MAX_CHUNK_BYTES = 8 << 20  # of the filter spectra that must stay in the CPU's cache


def rewrite_convolutions(graph: Graph, height: int, width: int) -> Graph:
    """Return an equivalent graph that uses Winograd's convolution, or `graph` if no layer gains.

    Args:
        graph: A result of `optimize_for_inference`.
        height: The height of every input image.
        width: The width of every input image.
    """
    if any(node.attributes.get("ceil_mode") for node in graph.nodes):
        return graph  # ONNX may infer a wrong output size for such a pooling layer
    shapes = infer_graph_shapes(graph, (_SMALL_BATCH_SIZE, 3, height, width))
    rewriter = _GraphRewriter(graph, shapes)
    return rewriter.build_graph() if any(map(rewriter.is_winograd_layer, graph.nodes)) else graph


class _GraphRewriter:
    def __init__(self, source: Graph, shapes: Shapes) -> None:
        self._source = source
        self._shapes = shapes
        self._graph = replace(source.copy(), nodes=[])
        self._tiled_names: dict[str, str] = {}
        # A factor that is known only at run time stops OpenVINO from storing the filter spectra.
        batch_size = self._add_node("Shape", source.input_name, end=1)
        one = self._add_node("Sign", self._add_node("Cast", batch_size, to=TensorProto.FLOAT))
        self._filter_transform = self._add_node("Mul", FILTER_TRANSFORM, one)

    def is_winograd_layer(self, node: Node) -> bool:
        weights = self._source.weights
        attributes = node.attributes
        shape = self._shapes.get(node.inputs[0], ())
        return (
            node.op_type == "Conv"
            and len(shape) == 4
            and all(name in weights for name in node.inputs[1:])
            and list(attributes.get("pads", ())) == [1, 1, 1, 1]
            and {*attributes.get("strides", ()), *attributes.get("dilations", ())} <= {1}
            and attributes.get("group", 1) == 1
            and shape[2] * shape[3] <= _MAX_PIXEL_COUNT
            and is_winograd_faster(shape, weights[node.inputs[1]].shape)
        )

    def build_graph(self) -> Graph:
        for node in self._source.nodes:
            if self.is_winograd_layer(node):
                self._add_untiled(node.output, self._add_convolution(node))
            elif self._can_stay_tiled(node):
                self._add_untiled(node.output, self._add_elementwise(node))
            else:
                self._graph.nodes.append(node)
        # This removes each untiled feature map that no layer reads.
        return self._graph.extract_subgraph(self._graph.input_name, self._graph.output_names)

    def _add_convolution(self, node: Node) -> str:
        input_name = node.inputs[0]
        filters, *optional_bias = (self._source.weights[name] for name in node.inputs[1:])
        height, width = self._shapes[input_name][2:]
        pixel_indices = compute_window_indices(height, width, margin=1)
        tiled_indices = compute_tiled_indices(height, width)[pixel_indices]
        tiled_indices[pixel_indices < 0] = _OUT_OF_RANGE_INDEX
        windows = self._add_gather(input_name, tiled_indices)
        products = self._add_products(self._add_transform(windows, INPUT_TRANSFORM), filters)
        tiles = self._add_reshape(self._add_transform(products, OUTPUT_TRANSFORM), -1, len(filters))
        return self._add_node("Add", tiles, *optional_bias) if optional_bias else tiles

    def _add_transform(self, windows: str, matrix: np.ndarray) -> str:
        """Add `matrix @ window @ matrix.T` for each 9×9 window."""
        rows = self._add_node("MatMul", matrix, self._add_reshape(windows, WINDOW_SIZE, -1))
        rows = self._add_reshape(rows, len(matrix), WINDOW_SIZE, -1)
        return self._add_node("MatMul", matrix, rows)

    def _add_products(self, input_spectra: str, filters: np.ndarray) -> str:
        """Add the products of the input and filter spectra, summed over the input channels."""
        output_channels, input_channels = filters.shape[:2]
        input_spectra = self._add_reshape(input_spectra, SPECTRUM_SIZE, -1, input_channels)
        taps = self._add_node("Identity", filters.transpose(2, 3, 1, 0).reshape(3 * 3, -1))
        chunk_size = SPECTRUM_SIZE
        while (
            chunk_size > WINDOW_SIZE and chunk_size * filters[..., 0, 0].nbytes > _MAX_CHUNK_BYTES
        ):
            chunk_size //= 3
        products = []
        for start in range(0, SPECTRUM_SIZE, chunk_size):
            bounds = np.array([[start], [start + chunk_size]], np.int64)
            filter_transform = self._add_node("Slice", self._filter_transform, *bounds)
            filter_chunk = self._add_node("MatMul", filter_transform, taps)
            filter_chunk = self._add_reshape(filter_chunk, -1, input_channels, output_channels)
            input_chunk = self._add_node("Slice", input_spectra, *bounds)
            products.append(self._add_node("MatMul", input_chunk, filter_chunk))
        return self._add_node("Concat", *products, axis=0)

    def _can_stay_tiled(self, node: Node) -> bool:
        weights = self._source.weights
        if self._tiled_names.keys().isdisjoint(node.inputs):
            return False
        if node.op_type == "BatchNormalization":
            return all(name in weights for name in node.inputs[1:])
        return node.op_type in _ELEMENTWISE_OPERATORS and all(
            _is_per_channel(weights[name], self._shapes.get(node.output, ()))
            if name in weights
            else self._shapes.get(name, ()) == self._shapes.get(node.output)
            for name in node.inputs
        )

    def _add_elementwise(self, node: Node) -> str:
        weights = self._source.weights
        inputs = [
            weights[name].ravel() if name in weights else self._get_tiled_name(name)
            for name in node.inputs
        ]
        return self._add_node(node.op_type, *inputs, **node.attributes)

    def _get_tiled_name(self, name: str) -> str:
        """Return the tiled form of the feature map `name`, which is added on first use."""
        if name not in self._tiled_names:
            _, channel_count, height, width = self._shapes[name]
            pixels = self._add_node("Transpose", name, perm=_SWAPPED_AXES)
            pixels = self._add_reshape(pixels, height * width, -1)
            # No layer reads the part of a tile that is outside the feature map.
            tiles = self._add_node("Gather", pixels, compute_window_indices(height, width, 0))
            self._tiled_names[name] = self._add_reshape(tiles, -1, channel_count)
        return self._tiled_names[name]

    def _add_untiled(self, name: str, tiled_name: str) -> None:
        """Record the tiled form of the feature map `name`, and add its (N, C, H, W) form."""
        self._tiled_names[name] = tiled_name
        _, channel_count, height, width = self._shapes[name]
        pixels = self._add_gather(name, compute_tiled_indices(height, width))
        pixels = self._add_reshape(pixels, height, width, -1, channel_count)
        self._graph.add_node("Transpose", name, pixels, perm=_SWAPPED_AXES)

    def _add_gather(self, name: str, tiled_indices: np.ndarray) -> str:
        """Add a selection of the pixels of the feature map `name`, for all images and channels."""
        height, width = self._shapes[name][2:]
        tiled_pixel_count = len(compute_window_indices(height, width, 0))
        pixels = self._add_reshape(self._get_tiled_name(name), tiled_pixel_count, -1)
        return self._add_node("Gather", pixels, tiled_indices)

    def _add_reshape(self, name: str, *shape: int) -> str:
        return self._add_node("Reshape", name, np.array(shape, np.int64))

    def _add_node(self, op_type: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        output = f"winograd:{len(self._graph.nodes)}"
        return self._graph.add_node(op_type, output, *inputs, **attributes)


def _is_per_channel(constant: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Return whether `constant` broadcasts to an (N, C, H, W) `shape` along no axis but C."""
    return len(shape) == 4 and (constant.size == 1 or constant.shape[-3:] == (constant.size, 1, 1))
