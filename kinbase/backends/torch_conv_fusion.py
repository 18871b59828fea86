"""Fuse a convolution with the epilogues before and after it, for inference on a Hopper GPU.

A residual unit of an IResNet then takes two kernels, and no separate pass over a feature map.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from kinbase.backends.torch_fusion import (
    EPILOGUE,
    EPILOGUE_OPERATORS,
    apply_epilogue,
    passes_kernel_test,
)
from kinbase.graph import Graph, Node

FUSED_CONV = "FusedConv"
_CHANNEL_MULTIPLE = 64
_HOPPER_CAPABILITY = (9, 0)  # the tiles are sized for its shared memory


def fuse_convolutions(graph: Graph) -> Graph:
    """Return an equivalent of a result of `fuse_epilogues`, to be run with `FUSED_OPERATORS`."""
    consumers = graph.get_consumers()
    private_nodes = {
        node.output: node
        for node in graph.nodes
        if len(consumers[node.output]) == 1 and node.output not in graph.output_names
    }
    fused = graph.copy()
    for index, node in enumerate(graph.nodes):
        convolution = private_nodes.get(node.inputs[0]) if node.op_type == EPILOGUE else None
        if convolution and (geometry := _get_supported_geometry(graph, convolution)):
            inputs = _absorb_input_affine(fused, convolution, private_nodes)
            fused.nodes[index] = Node(
                FUSED_CONV, (*inputs, *node.inputs[1:]), node.output, geometry
            )
    return fused.extract_subgraph(fused.input_name, fused.output_names)


def apply_fused_conv(
    inputs: Tensor,
    filters: Tensor,
    tap_shifts: Tensor,
    coefficients: Tensor,
    residual: Tensor | None = None,
    *,
    stride: int,
    padding: int,
) -> Tensor:
    """Return `apply_epilogue` of a convolution.

    Args:
        inputs: Shape (N, C, H, W).
        filters: Shape (K, C, S, S).
        tap_shifts: Shape (S * S, K). Each tap that lies inside the image adds its row to the sum.
        coefficients: As in `apply_epilogue`.
        residual: As in `apply_epilogue`.
        stride: Along both axes.
        padding: On all four sides.
    """
    shape = _compute_output_shape(inputs, filters, stride, padding)
    is_broadcast = residual is not None and residual.shape != shape
    if not is_broadcast and can_fuse_convolutions(inputs.device, filters.dtype):
        arguments = (inputs, filters, tap_shifts, coefficients, residual)
        return _run_kernel(*arguments, stride=stride, padding=padding)
    tap_filters = tap_shifts.T.reshape(len(filters), 1, *filters.shape[2:])
    shifts = F.conv2d(torch.ones_like(inputs[:1, :1]), tap_filters, None, stride, padding)
    sums = F.conv2d(inputs, filters, None, stride, padding)
    return apply_epilogue(sums + shifts, coefficients, residual)


def can_fuse_convolutions(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the fused kernel runs on `device`, for filters of `dtype`."""
    return (
        device.type == "cuda"
        and dtype != torch.float32
        and torch.cuda.get_device_capability(device) == _HOPPER_CAPABILITY
        and _passes_convolution_test(device, dtype)
    )


def _get_supported_geometry(graph: Graph, node: Node) -> dict[str, int] | None:
    """Return the stride and the padding of `node`, if it is a convolution that the kernel has."""
    if node.op_type != "Conv" or len(node.inputs) != 2 or node.inputs[1] not in graph.weights:
        return None
    out_channels, in_channels, *kernel_shape = graph.weights[node.inputs[1]].shape
    attributes = node.attributes
    strides = attributes.get("strides") or [1]
    pads = attributes.get("pads") or [0]
    is_supported = (
        len(kernel_shape) == 2
        and all(len(set(values)) == 1 for values in (kernel_shape, strides, pads))
        and pads[0] < kernel_shape[0]
        and {attributes.get("group", 1), *attributes.get("dilations", ())} == {1}
        and not attributes.get("auto_pad")
        and out_channels % _CHANNEL_MULTIPLE == in_channels % _CHANNEL_MULTIPLE == 0
    )
    return {"stride": strides[0], "padding": pads[0]} if is_supported else None


def _absorb_input_affine(
    graph: Graph, convolution: Node, private_nodes: dict[str, Node]
) -> tuple[str, str, str]:
    """Return the names of the input, the filters and the tap shifts. Updates `graph.weights`.

    A BatchNorm before the convolution is folded into it. Its shift does not apply to the padding,
    so it becomes one shift for each tap, rather than a bias.
    """
    input_name, filters_name = convolution.inputs
    filters = graph.weights[filters_name]
    input_shift = np.zeros(filters.shape[1], np.float32)
    previous = private_nodes.get(input_name)
    if previous and previous.op_type == EPILOGUE and len(previous.inputs) == 2:
        scale, shift, slope = graph.weights[previous.inputs[1]]
        is_batch_norm = previous.inputs[0] not in private_nodes or (
            private_nodes[previous.inputs[0]].op_type != "Conv"
        )
        if is_batch_norm and (slope == 1).all():
            input_name = previous.inputs[0]
            input_shift = shift
            graph.weights[filters_name] = filters * scale[:, None, None]
    tap_shifts = (input_shift @ filters.reshape(*filters.shape[:2], -1)).T.copy()
    return input_name, filters_name, graph.add_weight(f"{filters_name}:tap_shifts", tap_shifts)


def _compute_output_shape(
    inputs: Tensor, filters: Tensor, stride: int, padding: int
) -> tuple[int, ...]:
    sizes = [(size + 2 * padding - filters.shape[2]) // stride + 1 for size in inputs.shape[2:]]
    return len(inputs), len(filters), *sizes


def _run_kernel(
    inputs: Tensor,
    filters: Tensor,
    tap_shifts: Tensor,
    coefficients: Tensor,
    residual: Tensor | None = None,
    *,
    stride: int,
    padding: int,
) -> Tensor:
    from kinbase.backends.triton_convolution import run_convolution_kernel

    def convert_maps(maps: Tensor) -> Tensor:
        return maps.to(filters.dtype).contiguous(memory_format=torch.channels_last)

    outputs = torch.empty(
        _compute_output_shape(inputs, filters, stride, padding),
        dtype=filters.dtype,
        device=filters.device,
        memory_format=torch.channels_last,
    )
    residual = None if residual is None else convert_maps(residual)
    arguments = (convert_maps(inputs), convert_maps(filters), tap_shifts, coefficients, residual)
    run_convolution_kernel(*arguments, outputs, stride, padding)
    return outputs


@functools.cache
def _passes_convolution_test(device: torch.device, dtype: torch.dtype) -> bool:
    def compare_with_pytorch() -> None:
        generator = torch.Generator().manual_seed(0)
        shapes = ((2, 64, 3, 4), (64, 64, 3, 3), (9, 64), (3, 64), (2, 64, 3, 4))
        # Small integers, so that every precision is exact.
        arguments = [torch.randint(-1, 2, shape, generator=generator).float() for shape in shapes]
        inputs, filters, *others = (argument.to(device) for argument in arguments)
        outputs = _run_kernel(inputs, filters.to(dtype), *others, stride=1, padding=1)
        expected = apply_fused_conv(*arguments, stride=1, padding=1)
        torch.testing.assert_close(outputs.float().cpu(), expected)

    return passes_kernel_test("convolution", compare_with_pytorch)


FUSED_OPERATORS: dict[str, Callable[..., Tensor]] = {
    **EPILOGUE_OPERATORS,
    FUSED_CONV: apply_fused_conv,
}
