"""ONNX's convolution and pooling operators as PyTorch functions.

Keyword parameters are ONNX attributes, with one value for each of one to three spatial axes. `pads`
has all leading pads and then all trailing ones, such as (top, left, bottom, right).
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from kinbase.backends.torch_gradients import DepthwiseConvFunction, PointwiseConvFunction
from kinbase.backends.torch_winograd import WinogradConvFunction

Integers = list[int] | tuple[int, ...]

# By the number of spatial axes.
_CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_MAX_POOLS: dict[int, Callable[..., Tensor]] = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}
_MEAN_POOLS: dict[int, Callable[..., Tensor]] = {1: F.avg_pool1d, 2: F.avg_pool2d, 3: F.avg_pool3d}


def apply_conv(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Integers = (),
    pads: Integers = (),
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    auto_pad: str = "",
) -> Tensor:
    """Implement Conv."""
    rank = weight.ndim - 2
    strides, pads, dilations = _resolve_window(
        inputs, weight.shape[2:], strides, pads, dilations, auto_pad
    )
    if rank != 2:
        inputs, padding = _pad_if_asymmetric(inputs, pads)
        return _CONVOLUTIONS[rank](inputs, weight, bias, strides, padding, dilations, group)

    is_strided_pointwise = weight.shape[2:] == (1, 1) and max(strides) > 1
    if is_strided_pointwise and inputs.is_cpu and torch.is_grad_enabled():
        # With few channels, oneDNN's gradient of a strided 1×1 filter is wrong, or crashes.
        top, left, bottom, right = pads
        inputs = F.pad(inputs, (left, right, top, bottom))[..., :: strides[0], :: strides[1]]
        strides = (1, 1)
        pads = (0, 0, 0, 0)
    inputs, padding = _pad_if_asymmetric(inputs.contiguous(memory_format=torch.channels_last), pads)

    has_pointwise_geometry = {*strides, group} == {1} and padding == (0, 0)
    if has_pointwise_geometry and PointwiseConvFunction.is_applicable(inputs, weight):
        return PointwiseConvFunction.apply(inputs, weight, bias)
    has_depthwise_geometry = {*padding, *dilations} == {1} and strides[0] == strides[1]
    if has_depthwise_geometry and DepthwiseConvFunction.is_applicable(inputs, weight):
        return DepthwiseConvFunction.apply(inputs, weight, bias, strides[0])
    has_winograd_geometry = {*strides, *padding, *dilations, group} == {1}
    if has_winograd_geometry and WinogradConvFunction.is_applicable(inputs, weight):
        return WinogradConvFunction.apply(inputs, weight, bias)
    return F.conv2d(inputs, weight, bias, strides, padding, dilations, group)


def apply_max_pool(
    inputs: Tensor,
    *,
    kernel_shape: Integers,
    strides: Integers = (),
    pads: Integers = (),
    dilations: Integers = (),
    ceil_mode: int = 0,
    storage_order: int = 0,
    auto_pad: str = "",
) -> Tensor:
    """Implement MaxPool."""
    strides, pads, dilations = _resolve_window(
        inputs, kernel_shape, strides, pads, dilations, auto_pad
    )
    inputs, padding = _pad_if_asymmetric(inputs, pads, -math.inf, min(kernel_shape) // 2)
    max_pool = _MAX_POOLS[len(kernel_shape)]
    return max_pool(inputs, kernel_shape, strides, padding, dilations, bool(ceil_mode))


def apply_average_pool(
    inputs: Tensor,
    *,
    kernel_shape: Integers,
    strides: Integers = (),
    pads: Integers = (),
    dilations: Integers = (),
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    auto_pad: str = "",
) -> Tensor:
    """Implement AveragePool."""
    rank = len(kernel_shape)
    strides, pads, dilations = _resolve_window(
        inputs, kernel_shape, strides, pads, dilations, auto_pad
    )

    def average_with_padding(values: Tensor) -> Tensor:
        values, padding = _pad_if_asymmetric(values, pads, max_padding=min(kernel_shape) // 2)
        if max(dilations) == 1:
            return _MEAN_POOLS[rank](values, kernel_shape, strides, padding, bool(ceil_mode))
        channel_count = values.shape[1]
        filters = values.new_full((channel_count, 1, *kernel_shape), 1 / math.prod(kernel_shape))
        return _CONVOLUTIONS[rank](
            values, filters, None, strides, padding, dilations, channel_count
        )

    averages = average_with_padding(inputs)
    if count_include_pad:
        return averages
    unpadded_fractions = average_with_padding(torch.ones_like(inputs[:1, :1]))
    return averages / unpadded_fractions


def convert_pads(pads: Integers) -> list[int]:
    """Return ONNX's `pads` in the order of `F.pad`: in pairs, from the last axis to the first."""
    rank = len(pads) // 2
    return [pads[axis + offset] for axis in reversed(range(rank)) for offset in (0, rank)]


def _resolve_window(
    inputs: Tensor,
    kernel_shape: Sequence[int],
    strides: Integers,
    pads: Integers,
    dilations: Integers,
    auto_pad: str,
) -> tuple[Integers, Integers, Integers]:
    """Return the strides, pads and dilations, with the defaults of those that are empty."""
    rank = len(kernel_shape)
    strides = strides or (1,) * rank
    dilations = dilations or (1,) * rank
    if auto_pad:
        pads = _compute_same_padding(inputs, kernel_shape, strides, dilations, auto_pad)
    return strides, pads or (0,) * 2 * rank, dilations


def _pad_if_asymmetric(
    inputs: Tensor, pads: Integers, fill_value: float = 0.0, max_padding: float = math.inf
) -> tuple[Tensor, tuple[int, ...]]:
    """Return the inputs and the remaining padding.

    PyTorch's operators pad only symmetrically, and its pooling by at most half the kernel size.
    """
    rank = len(pads) // 2
    if pads[:rank] == pads[rank:] and max(pads) <= max_padding:
        return inputs, tuple(pads[:rank])
    return F.pad(inputs, convert_pads(pads), value=fill_value), (0,) * rank


def _compute_same_padding(
    inputs: Tensor,
    kernel_shape: Sequence[int],
    strides: Integers,
    dilations: Integers,
    auto_pad: str,
) -> list[int]:
    """Return the `pads` of TensorFlow's SAME mode, whose output length is ceil(length / stride)."""
    leading_pads = []
    trailing_pads = []
    for length, kernel_size, stride, dilation in zip(
        inputs.shape[2:], kernel_shape, strides, dilations, strict=True
    ):
        window_size = (kernel_size - 1) * dilation + 1
        total_pad = max(0, window_size - (length % stride or stride))
        leading_pad = (total_pad + 1) // 2 if auto_pad == "SAME_LOWER" else total_pad // 2
        leading_pads.append(leading_pad)
        trailing_pads.append(total_pad - leading_pad)
    return leading_pads + trailing_pads
