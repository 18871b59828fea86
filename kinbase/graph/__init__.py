"""The intermediate representation of every network: ordered ONNX operators and NumPy weights."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from kinbase.graph.formats.onnx_reference import OnnxReference

# The shape of each value, by name.
Shapes = dict[str, tuple[int, ...]]

# Operators whose constant inputs are all learned.
_PARAMETRIC_OPERATORS = {
    *("Conv", "Einsum", "Gemm", "InstanceNormalization", "LayerNormalization", "MatMul", "PRelu")
}
_IMAGE_CHANNEL_COUNT = 3
_MASKED_LOGIT = -1e4  # an additive attention mask has this value or a lower one


@dataclass(frozen=True)
class Node:
    """One operator, with its meaning in ONNX opset 20.

    Attributes:
        op_type: The ONNX operator, such as "Conv".
        inputs: Names of values and weights. An omitted optional input is "".
        output: The name of the node's only output value.
        attributes: The operator's attributes, under their ONNX names.
    """

    op_type: str
    inputs: tuple[str, ...]
    output: str
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass
class Graph:
    """A network with one NCHW input. No weight is used by two nodes.

    The names of values and weights are written to model files and checkpoints, so code that
    generates such names must keep generating the same ones.

    Attributes:
        input_name: The name of the input value.
        nodes: The operators in topological order.
        weights: Every constant input by name, whether it is trainable or not.
        output_names: The names of the output values.
        frozen_weight_names: Weights that training must not change, such as a BatchNorm scale
            under MXNet's `fix_gamma`.
        mxnet_symbol: The symbol JSON of a network that was imported from MXNet, or None. Its
            variables have the same names as `weights`.
        interleaved_names: Values whose first axis does not index the images, such as the
            (tokens, images, channels) of a transformer. The graph cannot be cut there.
        references: The ONNX models that the graph, or its parts, were imported from. An engine
            must reproduce them before it runs the graph.
    """

    input_name: str
    nodes: list[Node] = field(default_factory=list)
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    output_names: list[str] = field(default_factory=list)
    frozen_weight_names: frozenset[str] = frozenset()
    mxnet_symbol: str | None = None
    interleaved_names: frozenset[str] = frozenset()
    references: tuple[OnnxReference, ...] = field(default=(), compare=False, repr=False)

    def add_node(
        self, op_type: str, output: str, *inputs: str | np.ndarray, **attributes: Any
    ) -> str:
        """Append a node and return `output`. Each array in `inputs` becomes a new weight."""
        input_names = [
            value if isinstance(value, str) else self.add_weight(f"{output}:{index}", value)
            for index, value in enumerate(inputs)
        ]
        self.nodes.append(Node(op_type, tuple(input_names), output, attributes))
        return output

    def add_weight(self, name: str, array: np.ndarray) -> str:
        """Store `array` under `name`, made unique by a suffix if necessary, and return the name."""
        while name in self.weights:
            name += "+"
        self.weights[name] = array
        return name

    def copy(self) -> Graph:
        """Return a shallow copy: the lists and the dict are new, and the arrays are shared."""
        return replace(
            self,
            nodes=list(self.nodes),
            weights=dict(self.weights),
            output_names=list(self.output_names),
        )

    def shares_content(self, other: Graph) -> bool:
        """Return whether both graphs have the same outputs, and share their nodes and weights."""
        is_shared = self.nodes is other.nodes and self.weights is other.weights
        return is_shared and self.output_names == other.output_names

    def extract_subgraph(self, input_name: str, output_names: list[str]) -> Graph:
        """Return only the nodes and weights that compute `output_names` from `input_name`."""
        required_names = set(output_names)
        reversed_nodes = []
        for node in reversed(self.nodes):
            if node.output in required_names and node.output != input_name:
                required_names.update(node.inputs)
                reversed_nodes.append(node)
        return replace(
            self,
            input_name=input_name,
            nodes=reversed_nodes[::-1],
            weights={name: array for name, array in self.weights.items() if name in required_names},
            output_names=output_names,
        )

    def get_consumers(self) -> defaultdict[str, list[Node]]:
        """Return, for each value or weight name, the nodes that take it as an input."""
        consumers = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                consumers[name].append(node)
        return consumers

    def get_trainable_weight_names(self) -> list[str]:
        """Return the names of the weights that gradient descent updates, in node order."""
        trainable_names: list[str] = []
        for node in self.nodes:
            weight_names = [name for name in node.inputs if name in self.weights]
            if node.op_type in _PARAMETRIC_OPERATORS:
                trainable_names += weight_names
            elif node.op_type == "BatchNormalization":
                trainable_names += weight_names[:2]  # the running statistics follow
            elif node.op_type in ("Add", "Mul"):
                trainable_names += [
                    name for name in weight_names if _is_learned_operand(self.weights[name])
                ]
        return [name for name in trainable_names if name not in self.frozen_weight_names]

    def reshape_prelu_slopes(self) -> None:
        """Reshape the slopes of each PReLU on feature maps to (C, 1, 1), in place.

        MXNet and PyTorch store them as (C,), which would broadcast along the width.
        """
        flat_values: set[str] = set()
        for node in self.nodes:
            constant = self.weights.get(node.inputs[-1])
            if node.op_type == "Reshape":
                is_flat = constant is None or len(constant) != 4
            else:
                flattens = node.op_type in ("Flatten", "Gemm", "MatMul")
                is_flat = flattens or node.inputs[0] in flat_values
            if is_flat:
                flat_values.add(node.output)
            elif node.op_type == "PRelu" and constant is not None:
                self.weights[node.inputs[1]] = constant.reshape(-1, 1, 1)


def _is_learned_operand(constant: np.ndarray) -> bool:
    """Tell a learned bias or scale from input scaling (one value a channel) and from a mask."""
    if constant.size <= _IMAGE_CHANNEL_COUNT or constant.dtype.kind != "f":
        return False
    return not constant.min() <= _MASKED_LOGIT
