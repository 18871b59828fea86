"""Compile a network for training, one region between two linear layers at a time.

`torch.compile` gains by fusing BatchNorm, activations and additions, and leaves the convolutions
to a library. A deep network repeats a few such regions, and each distinct one is compiled once.
"""

import itertools
import os
import shutil
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kinbase.backends.torch_network import GraphModule
from kinbase.graph import Node
from kinbase.progress import logger

_CXX_COMPILERS = (os.environ.get("CXX", "g++"), "clang++", "cl")
_LINEAR_OPERATORS = {"Conv", "Gemm", "MatMul"}
_MAX_DISTINCT_REGIONS = 256

# An operator, the indices of its arguments among a region's values, and its keyword arguments.
# It has no names, so that the compiler recognises equal regions.
type _Instruction = tuple[Callable[..., Tensor], tuple[int, ...], dict[str, Any]]


class _Region(NamedTuple):
    input_names: list[str]
    output_names: list[str]
    instructions: list[_Instruction]
    output_indices: list[int]
    is_linear: bool


class CompiledNetwork(nn.Module):
    """Runs `network` on its own weights and in its current mode, eagerly if compiling fails."""

    def __init__(self, network: GraphModule) -> None:
        super().__init__()
        self.network = network
        node_groups = itertools.groupby(network.graph.nodes, _is_linear_layer)
        self._regions = [_build_region(network, list(nodes)) for _, nodes in node_groups]
        # Otherwise timings would choose the order of summation, and a resumed run could differ.
        options: dict[str, Any] = {"deterministic": True}
        self._run_compiled: Callable[..., list[Tensor]] = torch.compile(
            _run_instructions, dynamic=False, options=options
        )

    def forward(self, inputs: Tensor) -> list[Tensor]:
        values = self.network.get_initial_values(inputs)
        with torch._dynamo.config.patch(recompile_limit=_MAX_DISTINCT_REGIONS):
            for region in self._regions:
                outputs = self._run_region(region, [values[name] for name in region.input_names])
                values.update(zip(region.output_names, outputs, strict=True))
        return [values[name] for name in self.network.graph.output_names]

    def _run_region(self, region: _Region, inputs: list[Any]) -> list[Tensor]:
        if not region.is_linear:
            try:
                return self._run_compiled(region.instructions, region.output_indices, inputs)
            except torch._dynamo.exc.TorchDynamoException as error:
                reason = str(error).strip().partition("\n")[0]
                logger.warning("Continuing without torch.compile, which failed: %s", reason)
                self._run_compiled = _run_instructions
        return _run_instructions(region.instructions, region.output_indices, inputs)


def find_missing_compiler(device: torch.device) -> str | None:
    """Return the name of a tool that compiling for `device` needs, and this machine lacks."""
    if not any(map(shutil.which, _CXX_COMPILERS)):
        return "a C++ compiler"
    if device.type == "cuda" and not find_spec("triton"):
        return "Triton"
    return None


def _is_linear_layer(node: Node) -> bool:
    return node.op_type in _LINEAR_OPERATORS


def _build_region(network: GraphModule, nodes: Sequence[Node]) -> _Region:
    graph = network.graph
    computed_names = [node.output for node in nodes]
    used_names = dict.fromkeys(name for node in nodes for name in node.inputs)
    input_names = [name for name in used_names if name not in computed_names]
    indices = {name: index for index, name in enumerate([*input_names, *computed_names])}
    instructions = []
    for node in nodes:
        operator, attributes = network.get_operator(node)
        instructions.append((operator, tuple(indices[name] for name in node.inputs), attributes))
    other_nodes = [node for node in graph.nodes if node.output not in computed_names]
    required_names = {*graph.output_names, *(name for node in other_nodes for name in node.inputs)}
    output_names = [name for name in computed_names if name in required_names]
    output_indices = [indices[name] for name in output_names]
    return _Region(
        input_names, output_names, instructions, output_indices, _is_linear_layer(nodes[0])
    )


def _run_instructions(
    instructions: list[_Instruction], output_indices: list[int], inputs: list[Any]
) -> list[Tensor]:
    values = list(inputs)
    for operator, argument_indices, attributes in instructions:
        values.append(operator(*[values[index] for index in argument_indices], **attributes))
    return [values[index] for index in output_indices]
