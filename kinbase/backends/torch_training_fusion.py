"""Fuse each BatchNorm with the PReLU and the addition after it, for training on a GPU."""

import functools
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kinbase.backends.torch_fusion import has_kernel_layout, passes_kernel_test
from kinbase.backends.torch_network import GraphModule
from kinbase.graph import Graph, Node

_MAX_ELEMENT_COUNT = 2**30  # the kernels have 32-bit offsets


class FusedNetwork(nn.Module):
    """Runs `network` on its own weights and in its current mode. See `can_fuse_batch_norm`."""

    def __init__(self, network: GraphModule) -> None:
        super().__init__()
        self.network = network
        self._node_groups = _group_nodes(network.graph)
        self._last_group_indices = {
            name: index
            for index, nodes in enumerate(self._node_groups)
            for node in nodes
            for name in node.inputs
            if name not in network.graph.output_names
        }

    def forward(self, inputs: Tensor) -> list[Tensor]:
        values = self.network.get_initial_values(inputs)
        for index, nodes in enumerate(self._node_groups):
            if not self._try_fused_kernel(nodes, values):
                for node in nodes:
                    operator, attributes = self.network.get_operator(node)
                    arguments = [values[name] for name in node.inputs]
                    values[node.output] = operator(*arguments, **attributes)
            for name in {name for node in nodes for name in node.inputs}:
                if self._last_group_indices.get(name) == index:
                    values.pop(name, None)
        return [values[name] for name in self.network.graph.output_names]

    def _try_fused_kernel(self, nodes: list[Node], values: dict[str, Any]) -> bool:
        """Store the last node's output in `values`, or return False if the kernel does not fit."""
        from kinbase.backends.triton_batch_norm import BatchNormFunction

        batch_norm = nodes[0]
        if batch_norm.op_type != "BatchNormalization":
            return False
        inputs, scale, shift, mean, variance = (values[name] for name in batch_norm.inputs)
        operands = {}
        for previous, node in pairwise(nodes):
            [name] = set(node.inputs) - {previous.output}
            operands[node.op_type] = values[name]
        residual = operands.get("Add")
        is_supported = (
            has_kernel_layout(inputs, residual)
            and len(scale) < inputs.numel() <= _MAX_ELEMENT_COUNT
            and (self.network.training or not torch.is_grad_enabled())
        )
        if not is_supported:
            return False
        values[nodes[-1].output] = BatchNormFunction.apply(
            *(inputs, scale, shift, operands.get("PRelu"), residual, mean, variance),
            batch_norm.attributes.get("epsilon", 1e-5),
            batch_norm.attributes.get("momentum", 0.9),
            self.network.training,
        )
        return True


def can_fuse_batch_norm(device: torch.device) -> bool:
    """Return whether `device` can run a `FusedNetwork`."""
    return device.type == "cuda" and _passes_batch_norm_test(device)


def _group_nodes(graph: Graph) -> list[list[Node]]:
    """Return the nodes in an executable order. A BatchNorm is grouped with what it fuses."""
    consumers = graph.get_consumers()
    groups: dict[str, list[Node]] = {}
    for node in graph.nodes:
        group = []
        for name in node.inputs:
            is_private = len(consumers[name]) == 1 and name not in graph.output_names
            if is_private and name in groups and _can_extend_group(graph, groups[name], node):
                group = groups.pop(name)
                break
        groups[node.output] = [*group, node]
    return list(groups.values())


def _can_extend_group(graph: Graph, group: list[Node], node: Node) -> bool:
    if group[0].op_type != "BatchNormalization" or group[-1].op_type == "Add":
        return False
    if node.op_type == "PRelu" and len(group) == 1:
        scale = graph.weights.get(group[0].inputs[1])
        slope = graph.weights.get(node.inputs[1])
        return scale is not None and slope is not None and slope.shape == (len(scale), 1, 1)
    return node.op_type == "Add"


@functools.cache
def _passes_batch_norm_test(device: torch.device) -> bool:
    def compute_results(network: nn.Module, device: torch.device) -> list[Tensor]:
        maps = torch.arange(8640.0).sin().view(3, 6, 10, 48).permute(0, 3, 1, 2)
        inputs = maps.to(device).requires_grad_()
        [outputs] = network.to(device)(inputs)
        gradients = torch.autograd.grad(outputs.square().sum(), [inputs, *network.parameters()])
        return [tensor.cpu() for tensor in (outputs, *gradients, *network.buffers())]

    def compare_with_pytorch() -> None:
        graph = Graph("x", output_names=["sum"])
        weights = np.linspace(0.2, 2, 5 * 48, dtype=np.float32).reshape(5, 48)
        graph.add_node("BatchNormalization", "normalized", "x", *weights[:4])
        graph.add_node("PRelu", "activated", "normalized", weights[4, :, None, None])
        graph.add_node("Add", "sum", "activated", "x")
        actual = compute_results(FusedNetwork(GraphModule(graph)), device)
        expected = compute_results(GraphModule(graph), torch.device("cpu"))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)

    return passes_kernel_test("BatchNorm", compare_with_pytorch)
