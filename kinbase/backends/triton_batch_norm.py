# ruff: noqa: ANN001 (Triton reads a kernel's annotations as data types)
# mypy: allow-untyped-defs, allow-incomplete-defs
"""BatchNorm with a following PReLU and addition, for training. Importing this requires Triton.

Feature maps are matrices with a row for each pixel. Each direction takes two kernels on one grid.
In the first, each program sums over its tiles. In the second, each adds up those partial sums, in
a fixed order so that results are repeatable, and transforms its tiles.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_ROWS = tl.constexpr(128)
_TILE_CHANNELS = tl.constexpr(32)
_MAX_PARTIAL_COUNT = tl.constexpr(128)
_PROGRAM_COUNT = 512
_WARP_COUNT = 4


class BatchNormFunction(torch.autograd.Function):
    """`prelu(batch_norm(inputs), slope) + residual`, on channels-last feature maps of one shape.

    `slope` and `residual` may be None. `momentum` is the weight of the old running statistics.
    Without `training`, it normalises by those, and has no gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        scale: Tensor,
        shift: Tensor,
        slope: Tensor | None,
        residual: Tensor | None,
        running_mean: Tensor,
        running_variance: Tensor,
        epsilon: float,
        momentum: float,
        training: bool,
    ) -> Tensor:
        outputs = torch.empty_like(inputs)
        moments = scale.new_empty(2, len(scale))  # the mean and the inverse standard deviation
        partial_sums = None
        if training:
            partial_sums = scale.new_empty(2, _MAX_PARTIAL_COUNT.value, len(scale))
            _launch_kernel(_sum_moments, inputs, partial_sums)
        _launch_kernel(
            _normalize_inputs,
            inputs,
            *(partial_sums, scale, shift, slope, residual, running_mean, running_variance),
            *(epsilon, momentum, moments, outputs),
        )
        ctx.save_for_backward(inputs, moments, scale, shift, slope)
        return outputs

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, *parameters = ctx.saved_tensors
        moments = parameters[0]
        output_grad = output_grad.contiguous(memory_format=torch.channels_last)
        partial_sums = moments.new_empty(3, _MAX_PARTIAL_COUNT.value, inputs.shape[1])
        gradients = [
            None if tensor is None else torch.empty_like(tensor)
            for tensor in (inputs, *parameters[1:])
        ]
        _launch_kernel(_sum_gradients, inputs, output_grad, *parameters, partial_sums)
        _launch_kernel(
            _propagate_gradient, inputs, output_grad, *parameters, partial_sums, *gradients
        )
        return *gradients, output_grad if ctx.needs_input_grad[4] else None, *[None] * 5


def _launch_kernel(kernel: Any, inputs: Tensor, *arguments: object) -> None:
    channel_count = inputs.shape[1]
    row_count = inputs.numel() // channel_count
    tiles_per_row = triton.cdiv(channel_count, _TILE_CHANNELS.value)
    tiles_per_column = triton.cdiv(row_count, _TILE_ROWS.value)
    partial_count = min(_MAX_PARTIAL_COUNT.value, triton.cdiv(_PROGRAM_COUNT, tiles_per_row))
    # The fewest programs among which none has more tiles.
    partial_count = triton.cdiv(tiles_per_column, triton.cdiv(tiles_per_column, partial_count))
    with torch.cuda.device_of(inputs):
        kernel[tiles_per_row, partial_count](
            row_count,
            channel_count,
            inputs,
            *arguments,
            num_warps=_WARP_COUNT,
            enable_fp_fusion=True,
        )


@triton.jit(do_not_specialize=["row_count"])
def _sum_moments(row_count, channel_count, inputs, partial_sums) -> None:
    channels, is_channel = _get_channels(channel_count)
    # Deviations from one row, since raw squares would cancel if the mean is large.
    origin = tl.load(inputs + channels, is_channel).to(tl.float32)
    sums = tl.zeros([_TILE_ROWS, _TILE_CHANNELS], tl.float32)
    square_sums = tl.zeros([_TILE_ROWS, _TILE_CHANNELS], tl.float32)
    for tile in range(tl.program_id(1), tl.cdiv(row_count, _TILE_ROWS), tl.num_programs(1)):
        offsets, is_valid = _get_tile_offsets(tile, row_count, channel_count)
        values = tl.load(inputs + offsets, is_valid).to(tl.float32)
        deviations = tl.where(is_valid, values - origin, 0)
        sums += deviations
        square_sums += deviations * deviations
    _store_partial_sum(partial_sums, 0, sums, channel_count)
    _store_partial_sum(partial_sums, 1, square_sums, channel_count)


@triton.jit(do_not_specialize=["row_count"])
def _normalize_inputs(
    row_count,
    channel_count,
    inputs,
    partial_sums,
    scales,
    shifts,
    slopes,
    residual,
    running_means,
    running_variances,
    epsilon,
    momentum,
    moments,
    outputs,
) -> None:
    channels, is_channel = _get_channels(channel_count)
    is_written = channels < tl.where(tl.program_id(1) == 0, channel_count, 0)
    if partial_sums is None:
        mean = tl.load(running_means + channels, is_channel)
        variance = tl.load(running_variances + channels, is_channel)
    else:
        deviation = _load_total(partial_sums, 0, channel_count) / row_count
        mean_square = _load_total(partial_sums, 1, channel_count) / row_count
        mean = tl.load(inputs + channels, is_channel).to(tl.float32) + deviation
        variance = tl.maximum(mean_square - deviation * deviation, 0, tl.PropagateNan.ALL)
        unbiased_variance = variance * row_count / (row_count - 1)
        _update_average(running_means + channels, mean, momentum, is_written)
        _update_average(running_variances + channels, unbiased_variance, momentum, is_written)
    inverse_std = tl.rsqrt(variance + epsilon)
    tl.store(moments + channels, mean, is_written)
    tl.store(moments + channel_count + channels, inverse_std, is_written)

    scale = tl.load(scales + channels, is_channel)
    shift = tl.load(shifts + channels, is_channel)
    if slopes is not None:
        slope = tl.load(slopes + channels, is_channel)
    for tile in range(tl.program_id(1), tl.cdiv(row_count, _TILE_ROWS), tl.num_programs(1)):
        offsets, is_valid = _get_tile_offsets(tile, row_count, channel_count)
        normalized = (tl.load(inputs + offsets, is_valid).to(tl.float32) - mean) * inverse_std
        values = normalized * scale + shift
        if slopes is not None:
            values = tl.where(values > 0, values, values * slope)
        if residual is not None:
            values += tl.load(residual + offsets, is_valid).to(tl.float32)
        tl.store(outputs + offsets, values, is_valid)


@triton.jit(do_not_specialize=["row_count"])
def _sum_gradients(
    row_count, channel_count, inputs, output_grad, moments, scales, shifts, slopes, partial_sums
) -> None:
    mean, inverse_std, scale, shift, slope = _load_parameters(
        moments, scales, shifts, slopes, channel_count
    )
    scale_grads = tl.zeros([_TILE_ROWS, _TILE_CHANNELS], tl.float32)
    shift_grads = tl.zeros([_TILE_ROWS, _TILE_CHANNELS], tl.float32)
    slope_grads = tl.zeros([_TILE_ROWS, _TILE_CHANNELS], tl.float32)
    for tile in range(tl.program_id(1), tl.cdiv(row_count, _TILE_ROWS), tl.num_programs(1)):
        offsets, is_valid = _get_tile_offsets(tile, row_count, channel_count)
        normalized = (tl.load(inputs + offsets, is_valid, 0).to(tl.float32) - mean) * inverse_std
        gradient = tl.load(output_grad + offsets, is_valid, 0).to(tl.float32)
        if slopes is not None:
            values = normalized * scale + shift
            slope_grads += tl.where(values > 0, 0, gradient * values)
            gradient = tl.where(values > 0, gradient, gradient * slope)
        scale_grads += gradient * normalized
        shift_grads += gradient
    _store_partial_sum(partial_sums, 0, scale_grads, channel_count)
    _store_partial_sum(partial_sums, 1, shift_grads, channel_count)
    if slopes is not None:
        _store_partial_sum(partial_sums, 2, slope_grads, channel_count)


@triton.jit(do_not_specialize=["row_count"])
def _propagate_gradient(
    row_count,
    channel_count,
    inputs,
    output_grad,
    moments,
    scales,
    shifts,
    slopes,
    partial_sums,
    input_grad,
    scale_grads,
    shift_grads,
    slope_grads,
) -> None:
    channels, _ = _get_channels(channel_count)
    is_written = channels < tl.where(tl.program_id(1) == 0, channel_count, 0)
    mean, inverse_std, scale, shift, slope = _load_parameters(
        moments, scales, shifts, slopes, channel_count
    )
    scale_grad = _load_total(partial_sums, 0, channel_count)
    shift_grad = _load_total(partial_sums, 1, channel_count)
    tl.store(scale_grads + channels, scale_grad, is_written)
    tl.store(shift_grads + channels, shift_grad, is_written)
    if slopes is not None:
        tl.store(slope_grads + channels, _load_total(partial_sums, 2, channel_count), is_written)
    mean_scale_grad = scale_grad / row_count
    mean_shift_grad = shift_grad / row_count
    for tile in range(tl.program_id(1), tl.cdiv(row_count, _TILE_ROWS), tl.num_programs(1)):
        offsets, is_valid = _get_tile_offsets(tile, row_count, channel_count)
        normalized = (tl.load(inputs + offsets, is_valid).to(tl.float32) - mean) * inverse_std
        gradient = tl.load(output_grad + offsets, is_valid).to(tl.float32)
        if slopes is not None:
            gradient = tl.where(normalized * scale + shift > 0, gradient, gradient * slope)
        gradient -= mean_shift_grad + normalized * mean_scale_grad
        tl.store(input_grad + offsets, gradient * (scale * inverse_std), is_valid)


@triton.jit
def _get_channels(channel_count):  # noqa: ANN202
    """Return the program's channel indices and their mask, each with shape (1, _TILE_CHANNELS)."""
    channels = tl.program_id(0) * _TILE_CHANNELS + tl.arange(0, _TILE_CHANNELS)[None, :]
    return channels, channels < channel_count


@triton.jit
def _get_tile_offsets(tile, row_count, channel_count):  # noqa: ANN202
    channels, is_channel = _get_channels(channel_count)
    rows = tile * _TILE_ROWS + tl.arange(0, _TILE_ROWS)[:, None]
    return rows * channel_count + channels, (rows < row_count) & is_channel


@triton.jit
def _load_parameters(moments, scales, shifts, slopes, channel_count):  # noqa: ANN202
    channels, is_channel = _get_channels(channel_count)
    mean = tl.load(moments + channels, is_channel)
    inverse_std = tl.load(moments + channel_count + channels, is_channel)
    scale = tl.load(scales + channels, is_channel)
    shift = tl.load(shifts + channels, is_channel)
    slope = 1.0 if slopes is None else tl.load(slopes + channels, is_channel)
    return mean, inverse_std, scale, shift, slope


@triton.jit
def _store_partial_sum(partial_sums, index, terms, channel_count) -> None:
    channels, is_channel = _get_channels(channel_count)
    offsets = (index * _MAX_PARTIAL_COUNT + tl.program_id(1)) * channel_count + channels
    tl.store(partial_sums + offsets, tl.sum(terms, 0, keep_dims=True), is_channel)


@triton.jit
def _load_total(partial_sums, index, channel_count):  # noqa: ANN202
    channels, is_channel = _get_channels(channel_count)
    partials = tl.arange(0, _MAX_PARTIAL_COUNT)[:, None]
    offsets = (index * _MAX_PARTIAL_COUNT + partials) * channel_count + channels
    is_valid = (partials < tl.num_programs(1)) & is_channel
    return tl.sum(tl.load(partial_sums + offsets, is_valid, 0), 0, keep_dims=True)


@triton.jit
def _update_average(pointers, value, momentum, mask) -> None:
    tl.store(pointers, momentum * tl.load(pointers, mask) + (1 - momentum) * value, mask)
