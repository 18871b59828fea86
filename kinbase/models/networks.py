"""Read an embedding network from its source, in any supported format."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kinbase.constants import CROP_SHAPE
from kinbase.graph import Graph
from kinbase.graph.preprocessing import Preprocessing
from kinbase.graph.roles import make_wrong_role_error
from kinbase.models.sources import ModelSource

_MIN_DETECTOR_OUTPUTS = 3  # scores, boxes and landmarks


class ParsedNetwork(NamedTuple):
    """A network as its file describes it.

    Attributes:
        graph: The operators and weights.
        declared_scaling: The input scaling that the file or its architecture implies, if any.
        input_size: The height and width of the input, in pixels.
    """

    graph: Graph
    declared_scaling: Preprocessing | None
    input_size: tuple[int, int]


def read_network(source: ModelSource) -> ParsedNetwork:
    """Parse the embedding network of `source`, importing only the libraries of its format."""
    if source.is_mxnet:
        return _read_mxnet_network(source)
    if source.traced or source.files[0].suffix.lower() == ".onnx":
        return _read_onnx_network(source)
    return _read_state_dict_network(source)


def _read_mxnet_network(source: ModelSource) -> ParsedNetwork:
    from kinbase.graph.formats.mxnet_import import read_mxnet_checkpoint

    symbol_path, params_path = source.files
    graph = read_mxnet_checkpoint(symbol_path, params_path, "embedder")
    return ParsedNetwork(graph, None, CROP_SHAPE)


def _read_state_dict_network(source: ModelSource) -> ParsedNetwork:
    from kinbase.graph.formats.state_dicts import read_state_dict

    graph, architecture = read_state_dict(source.files[0], "embedder")
    return ParsedNetwork(graph, architecture.input_scaling, architecture.input_size)


def _read_onnx_network(source: ModelSource) -> ParsedNetwork:
    from kinbase.graph.formats.onnx_files import read_onnx_model
    from kinbase.graph.formats.onnx_import import graph_from_onnx, read_declared_scaling
    from kinbase.graph.formats.onnx_reference import OnnxReference

    traced = source.traced
    read_model = (
        traced.export_verified_onnx if traced else partial(read_onnx_model, source.files[0])
    )
    onnx_model = read_model()
    if len(onnx_model.graph.output) >= _MIN_DETECTOR_OUTPUTS:
        raise make_wrong_role_error(source.name, "detector")
    declared_scaling = read_declared_scaling(onnx_model)
    graph, image_input = graph_from_onnx(onnx_model, source.name)
    reference = OnnxReference(source.name, source.sha256, read_model, image_input, graph)
    graph = replace(graph, references=(reference,))
    return ParsedNetwork(graph, declared_scaling, (image_input.height, image_input.width))
