# ruff: noqa: ANN001 (Triton reads a kernel's annotations as data types)
# mypy: allow-untyped-defs, allow-incomplete-defs
"""The GPU kernel of `torch_fusion.apply_epilogue`. Importing this module requires Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_ROWS = 64
_TILE_CHANNELS = 64


def run_epilogue_kernel(
    inputs: Tensor, coefficients: Tensor, residual: Tensor | None = None
) -> Tensor:
    """Implement `apply_epilogue` for channels-last feature maps of one shape."""
    outputs = torch.empty_like(inputs)
    channel_count = inputs.shape[1]
    row_count = inputs.numel() // channel_count
    grid = (triton.cdiv(row_count, _TILE_ROWS) * triton.cdiv(channel_count, _TILE_CHANNELS),)
    with torch.cuda.device_of(inputs):
        _compute_epilogue[grid](
            inputs,
            coefficients,
            residual,
            outputs,
            row_count,
            channel_count,
            _TILE_ROWS,
            _TILE_CHANNELS,
            enable_fp_fusion=True,
        )
    return outputs


@triton.jit(do_not_specialize=["row_count"])
def _compute_epilogue(
    inputs,
    coefficients,
    residual,
    outputs,
    row_count,
    channel_count,
    tile_rows: tl.constexpr,
    tile_channels: tl.constexpr,
) -> None:
    tiles_per_row = tl.cdiv(channel_count, tile_channels)
    rows = tl.program_id(0) // tiles_per_row * tile_rows + tl.arange(0, tile_rows)
    channels = tl.program_id(0) % tiles_per_row * tile_channels + tl.arange(0, tile_channels)
    is_channel = channels < channel_count
    is_valid = (rows < row_count)[:, None] & is_channel[None, :]
    offsets = rows[:, None].to(tl.int64) * channel_count + channels[None, :]
    scale = tl.load(coefficients + channels, is_channel)
    shift = tl.load(coefficients + channel_count + channels, is_channel)
    slope = tl.load(coefficients + 2 * channel_count + channels, is_channel)
    values = tl.load(inputs + offsets, is_valid).to(tl.float32) * scale + shift
    if residual is not None:
        values += tl.load(residual + offsets, is_valid).to(tl.float32)
    tl.store(outputs + offsets, tl.where(values > 0, values, values * slope), is_valid)
