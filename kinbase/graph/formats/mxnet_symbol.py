"""Edit the JSON of an MXNet symbol, and relate its nodes to a graph's value names."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kinbase.graph import Graph

EMBEDDING_LAYER = "fc1"  # insightface's name for it; loaders truncate a symbol there
_INDEX_SEPARATOR = "#"


def format_value_name(operator_name: str, node_index: int) -> str:
    """Return the graph's name for an operator's output. MXNet's names need not be unique."""
    return f"{operator_name}{_INDEX_SEPARATOR}{node_index}"


def parse_value_name(value_name: str) -> tuple[str, int]:
    """Return the arguments of the `format_value_name` call that returned `value_name`."""
    operator_name, _, node_index = value_name.rpartition(_INDEX_SEPARATOR)
    return operator_name, int(node_index)


def is_symbol_variable(weight_name: str) -> bool:
    """Tell a symbol's variable from a constant of the importer, which is named after a value."""
    return _INDEX_SEPARATOR not in weight_name


def truncate_symbol(symbol: dict[str, Any], output_index: int) -> None:
    """Make the node at `output_index` the last node and only output of `symbol`, in place."""
    symbol["nodes"] = symbol["nodes"][: output_index + 1]
    symbol["arg_nodes"] = [index for index in symbol["arg_nodes"] if index <= output_index]
    symbol["heads"] = [[output_index, 0, 0]]
    symbol.pop("node_row_ptr", None)


class SymbolEditor:
    """Appends operators to a copy of the symbol of a graph that was imported from MXNet."""

    def __init__(self, graph: Graph) -> None:
        assert graph.mxnet_symbol is not None
        self._symbol = json.loads(graph.mxnet_symbol)
        self._embedding_name = graph.output_names[0]

    @property
    def node_count(self) -> int:
        """The number of operators and variables."""
        return len(self._symbol["nodes"])

    def add_operator(
        self,
        operator: str,
        output: str,
        inputs: Sequence[str],
        weights: Mapping[str, np.ndarray],
        attributes: Mapping[str, object],
    ) -> None:
        """Append an operator, after a new variable for each of its weights.

        Args:
            operator: The MXNet operator, such as "FullyConnected".
            output: The graph's name for its output, from `format_value_name`.
            inputs: The graph's names for its inputs.
            weights: The graph's weights.
            attributes: The operator's MXNet attributes.
        """
        input_entries = [
            self._add_variable(name, weights[name]) if name in weights else self._get_entry(name)
            for name in inputs
        ]
        operator_name, _ = parse_value_name(output)
        self._symbol["nodes"].append(
            {
                "op": operator,
                "name": operator_name,
                "attrs": {key: str(value) for key, value in attributes.items()},
                "inputs": input_entries,
            }
        )

    def finalize_json(self) -> str:
        """Make the last operator the embedding layer and the only output, and return the JSON."""
        *earlier_nodes, last_node = self._symbol["nodes"]
        for index, node in enumerate(earlier_nodes):
            if node["name"] == EMBEDDING_LAYER:
                node["name"] = f"before_appending{index}"
        last_node["name"] = EMBEDDING_LAYER
        self._symbol["heads"] = [[len(earlier_nodes), 0, 0]]
        return json.dumps(self._symbol)

    def _add_variable(self, name: str, array: np.ndarray) -> list[int]:
        index = self.node_count
        attributes = {"__shape__": str(array.shape)}  # MXNet cannot always infer it
        self._symbol["nodes"].append(
            {"op": "null", "name": name, "attrs": attributes, "inputs": []}
        )
        self._symbol["arg_nodes"].append(index)
        return [index, 0, 0]

    def _get_entry(self, value_name: str) -> list[int]:
        """Return MXNet's reference to a value: its node index, output index and version."""
        if value_name == self._embedding_name:
            return list(self._symbol["heads"][0])
        _, node_index = parse_value_name(value_name)
        return [node_index, 0, 0]
