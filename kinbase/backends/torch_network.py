"""Run any graph as a trainable PyTorch module."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kinbase.backends.torch_device import is_out_of_memory, make_memory_error, start_download
from kinbase.backends.torch_operators import (
    MODE_DEPENDENT_OPERATORS,
    OPERATORS,
    STATIC_ARGUMENT_OPERATORS,
)
from kinbase.errors import UnsupportedModelError
from kinbase.graph import Graph, Node
from kinbase.graph.batch_norm import optimize_for_inference
from kinbase.graph.verification import GraphFunction, verify_graph


class GraphModule(nn.Module):
    """An interpreter of a graph's nodes. Feature maps and filters are channels-last.

    Args:
        graph: The network. Its trainable weights become parameters, and the others buffers.
        operators: The implementation of each ONNX operator.
        share_weights: Use the memory of the graph's arrays where possible, instead of a copy.
            Training such a module would modify `graph`.
    """

    def __init__(
        self,
        graph: Graph,
        operators: Mapping[str, Callable[..., Tensor]] = OPERATORS,
        share_weights: bool = False,
    ) -> None:
        super().__init__()
        verify_graph(graph, "PyTorch", torch.__version__, _compile_on_cpu)
        self.graph = graph
        self._operators = operators
        self._static_arguments = _collect_static_arguments(graph)

        # Weight names may contain dots, which PyTorch forbids in attribute names.
        tensor_names = [name for name in graph.weights if name not in self._static_arguments]
        self._attribute_names = {name: f"weight{index}" for index, name in enumerate(tensor_names)}
        trainable_names = set(graph.get_trainable_weight_names())
        for name, attribute_name in self._attribute_names.items():
            tensor = _convert_weight(graph.weights[name], share_weights)
            if name in trainable_names:
                self.register_parameter(attribute_name, nn.Parameter(tensor))
            else:
                self.register_buffer(attribute_name, tensor)

        last_consumers = {name: node for node in graph.nodes for name in node.inputs}
        self._steps = []
        for node in graph.nodes:
            last_used_names = {name for name in node.inputs if last_consumers[name] is node}
            names_to_free = last_used_names - set(graph.output_names)
            self._steps.append((node, names_to_free))

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the parameters and buffers under the graph's weight names."""
        return {name: getattr(self, attribute) for name, attribute in self._attribute_names.items()}

    def get_initial_values(self, inputs: Tensor) -> dict[str, Any]:
        """Return every value that no node computes, by name."""
        return {**self._static_arguments, **self.get_tensors(), self.graph.input_name: inputs}

    def get_operator(self, node: Node) -> tuple[Callable[..., Tensor], dict[str, Any]]:
        """Return the function of `node`, and its keyword arguments in the current mode."""
        mode = {"training": self.training} if node.op_type in MODE_DEPENDENT_OPERATORS else {}
        return self._operators[node.op_type], node.attributes | mode

    def forward(self, inputs: Tensor) -> list[Tensor]:
        """Return the graph's outputs.

        Raises:
            DeviceMemoryError: The batch does not fit on the device.
            UnsupportedModelError: An operator rejects its inputs or attributes.
        """
        values = self.get_initial_values(inputs)
        for node, names_to_free in self._steps:
            operator, attributes = self.get_operator(node)
            try:
                values[node.output] = operator(
                    *[values[name] for name in node.inputs], **attributes
                )
            except (RuntimeError, TypeError, ValueError, LookupError) as error:
                if is_out_of_memory(error):
                    raise make_memory_error() from None
                reason = str(error).partition("\n")[0]
                raise UnsupportedModelError(
                    f"The model's {node.op_type} {node.output} cannot run: {reason}"
                ) from error
            for name in names_to_free:
                del values[name]
        return [values[name] for name in self.graph.output_names]

    def to_graph(self) -> Graph:
        """Return the graph with a copy of the current weights."""
        tensors = self.get_tensors()
        arrays = start_download([*tensors.values()])()
        current_weights = {name: array.copy() for name, array in zip(tensors, arrays, strict=True)}
        return replace(self.graph, weights=self.graph.weights | current_weights)


def _compile_on_cpu(graph: Graph, height: int, width: int) -> GraphFunction:
    """Return a function that runs `graph` in float32, for comparison with its source."""
    module = GraphModule(optimize_for_inference(graph), share_weights=True).eval()

    @torch.no_grad()
    def run_graph(images: np.ndarray) -> list[np.ndarray]:
        return [output.numpy(force=True) for output in module(torch.from_numpy(images))]

    return run_graph


def _collect_static_arguments(graph: Graph) -> dict[str, Any]:
    """Return the inputs that operators take as Python values, by name. "" is an omitted input."""
    arguments: dict[str, Any] = {"": None}
    for node in graph.nodes:
        if node.op_type in STATIC_ARGUMENT_OPERATORS:
            constant_names = [name for name in node.inputs[1:] if name in graph.weights]
            arguments |= {name: graph.weights[name].tolist() for name in constant_names}
    return arguments


def _convert_weight(array: np.ndarray, share_memory: bool) -> Tensor:
    array = _flush_denormals(array)
    tensor = torch.from_numpy(array if share_memory and array.flags.writeable else array.copy())
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _flush_denormals(array: np.ndarray) -> np.ndarray:
    """Zero the denormals that weight decay leaves in dead channels: many CPUs are slow on them."""
    if array.dtype.kind != "f":
        return array
    is_tiny = abs(array) < np.finfo(np.float32).tiny
    return np.where(is_tiny, array.dtype.type(0), array) if array[is_tiny].any() else array
