"""Read an MXNet checkpoint as a graph, without MXNet."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from kinbase.errors import CorruptModelError, UnsupportedModelError, format_truncated_list
from kinbase.graph import Graph
from kinbase.graph.formats.errors import make_unreadable_error
from kinbase.graph.formats.mxnet_operators import try_add_operator
from kinbase.graph.formats.mxnet_params import read_params
from kinbase.graph.formats.mxnet_symbol import EMBEDDING_LAYER, format_value_name, truncate_symbol
from kinbase.graph.roles import Role, make_wrong_role_error


def read_mxnet_checkpoint(symbol_path: Path, params_path: Path, role: Role) -> Graph:
    """Return the checkpoint's network. An embedder's classification head is removed.

    Raises:
        CorruptModelError: A file is malformed, or the two files do not match.
        UnsupportedModelError: The network has the other role or an unsupported operator.
    """
    try:
        symbol = json.loads(symbol_path.read_bytes())
        names = [node["name"] for node in symbol["nodes"]]
        predicts_boxes = any("_bbox_pred" in name for name in names)
        actual_role: Role = "detector" if predicts_boxes else "embedder"
        if actual_role != role:
            raise make_wrong_role_error(symbol_path, actual_role)
        if role == "embedder" and EMBEDDING_LAYER in names:
            truncate_symbol(symbol, names.index(EMBEDDING_LAYER))
        elif role == "embedder":
            truncate_symbol(symbol, symbol["heads"][0][0])
        return _convert_symbol(symbol, read_params(params_path), symbol_path, params_path)
    except (ValueError, KeyError, TypeError, IndexError, AttributeError):
        raise make_unreadable_error(symbol_path, "an MXNet symbol") from None


def _convert_symbol(
    symbol: dict[str, Any], params: dict[str, np.ndarray], symbol_path: Path, params_path: Path
) -> Graph:
    nodes = symbol["nodes"]
    variable_names = [node["name"] for node in nodes if _is_variable(node)]
    input_name = "data" if "data" in variable_names else variable_names[0]
    missing_names = [name for name in variable_names if name not in params and name != input_name]
    if missing_names:
        raise CorruptModelError(
            f"{params_path} lacks {format_truncated_list(missing_names)}: it does not belong to "
            f"{symbol_path}."
        )

    graph = Graph(input_name, weights=params, mxnet_symbol=json.dumps(symbol))
    value_names = [
        node["name"] if _is_variable(node) else format_value_name(node["name"], index)
        for index, node in enumerate(nodes)
    ]
    for node, output in zip(nodes, value_names, strict=True):
        if _is_variable(node):
            continue
        # The key depends on the version of MXNet that wrote the symbol.
        attributes = {**node.get("param", {}), **node.get("attr", {}), **node.get("attrs", {})}
        inputs = [value_names[entry[0]] for entry in node["inputs"]]
        if not try_add_operator(graph, node["op"], output, inputs, attributes):
            raise UnsupportedModelError(
                f"{symbol_path} uses {node['op']} (in {node['name']}) in a way that kinbase "
                "cannot run."
            )

    output_names = [value_names[entry[0]] for entry in symbol["heads"]]
    graph = graph.extract_subgraph(input_name, output_names)
    shared_names = [
        name
        for name, consumers in graph.get_consumers().items()
        if name in params and len(consumers) > 1
    ]
    if shared_names:
        raise UnsupportedModelError(
            f"{symbol_path} shares {format_truncated_list(shared_names)} between layers, which "
            "kinbase does not support."
        )
    graph.reshape_prelu_slopes()
    return graph


def _is_variable(node: dict[str, Any]) -> bool:
    return bool(node["op"] == "null")
