"""Fuse the per-channel operators between two convolutions, for inference on a GPU.

A GPU needs as long for a pass over a feature map as for a small convolution. So a bias or a
BatchNorm, a residual addition and an activation become one `Epilogue` node, and one pass.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kinbase.backends.torch_operators import OPERATORS
from kinbase.graph import Graph, Node
from kinbase.progress import logger

EPILOGUE = "Epilogue"
_SLOPE_ROW = 2  # of the coefficients, after the scale and the shift


def fuse_epilogues(graph: Graph) -> Graph:
    """Return an equivalent graph for evaluation mode, to be run with `EPILOGUE_OPERATORS`."""
    consumers = graph.get_consumers()
    fused = graph.copy()
    producers: dict[str, Node] = {}
    for node in graph.nodes:
        for name in node.inputs:
            previous = producers.get(name)
            is_private = len(consumers[name]) == 1 and name not in graph.output_names
            if previous and is_private and (merged := _extend_epilogue(fused, previous, node)):
                del producers[name]
                producers[node.output] = merged
                break
        else:
            producers |= {part.output: part for part in _start_epilogue(fused, node)}
    fused.nodes = list(producers.values())
    return fused.extract_subgraph(fused.input_name, fused.output_names)


def apply_epilogue(inputs: Tensor, coefficients: Tensor, residual: Tensor | None = None) -> Tensor:
    """Return `prelu(inputs * scale + shift + residual, slope)`, computed in float32.

    Args:
        inputs: Shape (N, C, ...).
        coefficients: The scale, the shift and the slope, with shape (3, C).
        residual: Is broadcast against `inputs`.
    """
    if has_kernel_layout(inputs, residual) and can_fuse_epilogues(inputs.device):
        from kinbase.backends.triton_epilogue import run_epilogue_kernel

        return run_epilogue_kernel(inputs, coefficients, residual)
    scale, shift, slope = coefficients.view(3, -1, *[1] * (inputs.ndim - 2))
    outputs = torch.addcmul(shift, inputs, scale)
    if residual is not None:
        outputs = outputs + residual
    return outputs.where(outputs > 0, outputs * slope).to(inputs.dtype)


def can_fuse_epilogues(device: torch.device) -> bool:
    """Return whether `device` can run the fused kernel, without which fusion gains nothing."""
    return device.type == "cuda" and _passes_epilogue_test(device)


def has_kernel_layout(inputs: Tensor, residual: Tensor | None) -> bool:
    """Return whether the arguments are channels-last feature maps of one shape."""
    tensors = [inputs] if residual is None else [inputs, residual]
    return all(
        tensor.shape == inputs.shape and tensor.is_contiguous(memory_format=torch.channels_last)
        for tensor in tensors
    )


def passes_kernel_test(kernel_name: str, run_test: Callable[[], None]) -> bool:
    """Return whether `run_test` succeeds. A kernel needs Triton, a C compiler and a recent GPU."""
    try:
        run_test()
    except Exception as error:  # each missing part has its own exception type
        logger.debug("Running without the fused %s kernel: %s", kernel_name, error)
        return False
    return True


def _start_epilogue(graph: Graph, node: Node) -> list[Node]:
    """Return `node`, with any bias or BatchNorm as an epilogue. Updates `graph.weights`."""
    constants = [graph.weights[name] for name in node.inputs[1:] if name in graph.weights]
    if node.op_type == "Conv" and len(constants) == 2:
        convolution = replace(node, inputs=node.inputs[:2], output=f"{node.output}:unbiased")
        nodes = [convolution]
        input_name = convolution.output
        shift = constants[1]
        scale = np.ones_like(shift)
    elif node.op_type == "BatchNormalization" and len(constants) == 4:
        gamma, beta, mean, variance = constants
        nodes = []
        input_name = node.inputs[0]
        epsilon = node.attributes.get("epsilon", 1e-5)
        scale = gamma / np.sqrt(variance.astype(float) + epsilon)
        shift = beta - mean * scale
    else:
        return [node]
    coefficients_name = f"{node.output}:coefficients"
    graph.weights[coefficients_name] = np.array([scale, shift, np.ones_like(scale)], np.float32)
    return [*nodes, Node(EPILOGUE, (input_name, coefficients_name), node.output)]


def _extend_epilogue(graph: Graph, epilogue: Node, node: Node) -> Node | None:
    """Return one node that computes `epilogue` and then `node`, or None if there is none."""
    if epilogue.op_type != EPILOGUE:
        return None
    slopes = graph.weights[epilogue.inputs[1]][_SLOPE_ROW]
    if (slopes != 1).any():  # the activation is an epilogue's last operation
        return None
    inputs = epilogue.inputs
    other_names = [name for name in node.inputs if name != epilogue.output]
    constant = graph.weights.get(other_names[0]) if other_names else None
    if node.op_type == "Add" and constant is None and len(inputs) == 2:
        inputs = (*inputs, *other_names)
    elif node.op_type == "Relu":
        slopes[:] = 0
    elif node.op_type == "PRelu" and constant is not None and constant.shape == (len(slopes), 1, 1):
        slopes[:] = constant.ravel()
    else:
        return None
    return Node(EPILOGUE, inputs, node.output)


@functools.cache
def _passes_epilogue_test(device: torch.device) -> bool:
    def compare_with_pytorch() -> None:
        from kinbase.backends.triton_epilogue import run_epilogue_kernel

        maps = torch.linspace(-2, 2, 1296).view(3, 3, 3, 48).permute(0, 3, 1, 2)
        arguments = (maps, torch.linspace(-1, 1, 144).view(3, 48), maps.cos())
        outputs = run_epilogue_kernel(*[argument.to(device) for argument in arguments])
        torch.testing.assert_close(outputs.cpu(), apply_epilogue(*arguments))

    return passes_kernel_test("epilogue", compare_with_pytorch)


EPILOGUE_OPERATORS = {**OPERATORS, EPILOGUE: apply_epilogue}
