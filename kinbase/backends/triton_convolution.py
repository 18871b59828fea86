# ruff: noqa: ANN001 (Triton reads a kernel's annotations as data types)
# mypy: allow-untyped-defs, allow-incomplete-defs
"""The GPU kernel of `torch_conv_fusion.apply_fused_conv`. Importing this module requires Triton.

A program computes one output pixel of many images. Channels-last images and filters are then two
matrices, in which each row of the window is a range of columns. So tiles are loaded without a
gather or a mask, and the taps that lie in the padding are skipped.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_TILE_DEPTH = 64  # input channels in one matrix product


class _Tiling(NamedTuple):
    image_count: int
    channel_count: int
    warp_count: int
    stage_count: int


# The first that divides the number of output channels is used.
_TILINGS = (_Tiling(128, 256, 8, 3), _Tiling(128, 128, 4, 3), _Tiling(128, 64, 4, 3))


def run_convolution_kernel(
    inputs: Tensor,
    filters: Tensor,
    tap_shifts: Tensor,
    coefficients: Tensor,
    residual: Tensor | None,
    outputs: Tensor,
    stride: int,
    padding: int,
) -> None:
    """Write `apply_fused_conv` to `outputs`. All feature maps and `filters` are channels-last."""
    image_count, in_channels, height, width = inputs.shape
    _, out_channels, out_height, out_width = outputs.shape
    tiling = next(tiling for tiling in _TILINGS if out_channels % tiling.channel_count == 0)
    output_tile = [tiling.image_count, tiling.channel_count]
    grid = (
        out_height * out_width * out_channels // tiling.channel_count,
        triton.cdiv(image_count, tiling.image_count),
    )
    with torch.cuda.device_of(inputs):
        _compute_convolution[grid](
            _describe_matrix(inputs, [tiling.image_count, _TILE_DEPTH]),
            _describe_matrix(filters, [tiling.channel_count, _TILE_DEPTH]),
            tap_shifts,
            coefficients,
            None if residual is None else _describe_matrix(residual, output_tile),
            _describe_matrix(outputs, output_tile),
            in_channels,
            out_channels,
            height,
            width,
            out_width,
            filters.shape[2],
            stride,
            padding,
            *output_tile,
            _TILE_DEPTH,
            num_warps=tiling.warp_count,
            num_stages=tiling.stage_count,
            enable_fp_fusion=True,
        )


def _describe_matrix(tensor: Tensor, tile_shape: list[int]) -> TensorDescriptor:
    """Describe a channels-last tensor as a matrix with a row for each image or filter."""
    column_count = tensor.shape[1:].numel()
    return TensorDescriptor(tensor, [len(tensor), column_count], [column_count, 1], tile_shape)


@triton.jit(do_not_specialize=["height", "width", "out_width", "kernel_size", "stride", "padding"])
def _compute_convolution(
    inputs,
    filters,
    tap_shifts,
    coefficients,
    residual,
    outputs,
    in_channels,
    out_channels,
    height,
    width,
    out_width,
    kernel_size,
    stride,
    padding,
    tile_images: tl.constexpr,
    tile_channels: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    first_image = tl.program_id(1) * tile_images
    output_column = tl.program_id(0) * tile_channels
    first_channel = output_column % out_channels
    pixel = output_column // out_channels
    top = pixel // out_width * stride - padding
    left = pixel % out_width * stride - padding

    # The part of the window that lies inside the image.
    first_row = tl.maximum(0, -top)
    first_column = tl.maximum(0, -left)
    row_count = tl.minimum(kernel_size, height - top) - first_row
    column_count = tl.minimum(kernel_size, width - left) - first_column
    first_tap = first_row * kernel_size + first_column
    first_pixel = (top + first_row) * width + left + first_column

    channels = first_channel + tl.arange(0, tile_channels)
    padding_shift = tl.zeros([tile_channels], tl.float32)
    for row in range(row_count):
        for column in range(column_count):
            tap = first_tap + row * kernel_size + column
            padding_shift += tl.load(tap_shifts + tap * out_channels + channels)

    values = tl.zeros([tile_images, tile_channels], tl.float32)
    row_length = column_count * in_channels
    row = 0
    offset = 0
    for _ in range(row_count * row_length // tile_depth):
        input_column = (first_pixel + row * width) * in_channels + offset
        filter_column = (first_tap + row * kernel_size) * in_channels + offset
        input_tile = inputs.load([first_image, input_column])
        filter_tile = filters.load([first_channel, filter_column])
        values = tl.dot(input_tile, filter_tile.T, values)
        is_row_end = offset + tile_depth == row_length
        row = tl.where(is_row_end, row + 1, row)
        offset = tl.where(is_row_end, 0, offset + tile_depth)

    scale = tl.load(coefficients + channels)
    shift = tl.load(coefficients + out_channels + channels) + padding_shift * scale
    slope = tl.load(coefficients + 2 * out_channels + channels)
    values = values * scale + shift
    if residual is not None:
        values += residual.load([first_image, output_column]).to(tl.float32)
    values = tl.where(values > 0, values, values * slope)
    outputs.store([first_image, output_column], values.to(outputs.dtype))
