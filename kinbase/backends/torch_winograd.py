"""Winograd's convolution and both of its gradients, as PyTorch's matrix products on a CPU."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from kinbase.backends import winograd
from kinbase.backends.winograd import SPECTRUM_SIZE, TILE_SIZE

_INPUT_TRANSFORM = torch.from_numpy(winograd.INPUT_TRANSFORM)
_OUTPUT_TRANSFORM = torch.from_numpy(winograd.OUTPUT_TRANSFORM)
_FILTER_TRANSFORM = torch.from_numpy(winograd.FILTER_TRANSFORM)
_FLIPPED_FILTER_TRANSFORM = _FILTER_TRANSFORM.flip(1)  # of the filter rotated by 180°
# Chunks of these sizes keep the filter spectra and the input spectra in the CPU's cache.
_SPECTRUM_CHUNKS = [slice(start, start + 14) for start in range(0, SPECTRUM_SIZE, 14)]
_PIXELS_PER_CHUNK = 256 * TILE_SIZE**2
_MAX_CACHED_SHAPES = 32


class WinogradConvFunction(torch.autograd.Function):
    """A dense 3×3 convolution in float32. It saves only its arguments for the backward pass."""

    @staticmethod
    def is_applicable(inputs: Tensor, weight: Tensor) -> bool:
        """Return whether to use this function where stride, padding, dilation and groups are 1."""
        return (
            inputs.is_cpu
            and inputs.dtype == weight.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
            and not torch.compiler.is_compiling()
            and winograd.is_winograd_faster(inputs.shape, weight.shape)
            and winograd.cpu_prefers_winograd()
        )

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        shape = (len(inputs), len(weight), *inputs.shape[2:])
        outputs = torch.empty(shape, dtype=inputs.dtype, memory_format=torch.channels_last)
        for images in _split_batch(inputs):
            spectra = _compute_spectra(inputs[images])
            _convolve_spectra(spectra, weight, outputs[images], is_transposed=False)
        return outputs if bias is None else outputs.add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        input_grad = torch.empty_like(inputs, memory_format=torch.channels_last)
        weight_grad = torch.zeros_like(weight, memory_format=torch.channels_last)
        for images in _split_batch(inputs):
            spectra = _compute_spectra(output_grad[images])
            if needs_input_grad:
                _convolve_spectra(spectra, weight, input_grad[images], is_transposed=True)
            if needs_weight_grad:
                _accumulate_weight_gradient(spectra, inputs[images], weight_grad)
        return (
            input_grad if needs_input_grad else None,
            weight_grad if needs_weight_grad else None,
            output_grad.sum((0, 2, 3)) if needs_bias_grad else None,
        )


def _split_batch(inputs: Tensor) -> list[slice]:
    image_count = math.ceil(_PIXELS_PER_CHUNK / inputs[0, 0].numel())
    return [slice(start, start + image_count) for start in range(0, len(inputs), image_count)]


def _compute_spectra(feature_map: Tensor) -> Tensor:
    return _transform_windows(_gather_windows(feature_map, margin=1), _INPUT_TRANSFORM)


def _convolve_spectra(
    spectra: Tensor, weight: Tensor, outputs: Tensor, is_transposed: bool
) -> None:
    """Fill the channels-last `outputs`. The transposed convolution gives the input gradient."""
    image_count, channel_count, height, width = outputs.shape
    taps = _flatten_pixels(weight)
    filter_transform = _FLIPPED_FILTER_TRANSFORM if is_transposed else _FILTER_TRANSFORM
    products = spectra.new_empty(*spectra.shape[:2], channel_count)
    for chunk in _SPECTRUM_CHUNKS:
        filters = _multiply_matrices(filter_transform[chunk], taps).transpose(0, 1)
        torch.bmm(spectra[chunk], filters if is_transposed else filters.mT, out=products[chunk])
    tiles = _transform_windows(products, _OUTPUT_TRANSFORM).flatten(0, 1)
    row_indices = _get_tiled_rows(image_count, height, width)
    torch.index_select(tiles, 0, row_indices, out=_flatten_pixels(outputs).flatten(0, 1))


def _accumulate_weight_gradient(grad_spectra: Tensor, inputs: Tensor, weight_grad: Tensor) -> None:
    """Add to the channels-last `weight_grad`, from the spectra of the output gradient.

    It is the derivative of `(inputs * input_grad).sum()`, which reuses those spectra.
    """
    tap_grad = _flatten_pixels(weight_grad)
    input_spectra = _transform_windows(_gather_windows(inputs, margin=0), _OUTPUT_TRANSFORM.T)
    for chunk in _SPECTRUM_CHUNKS:
        filter_grad = (grad_spectra[chunk].mT @ input_spectra[chunk]).transpose(0, 1)
        transform = _FLIPPED_FILTER_TRANSFORM[chunk].T
        tap_grad.baddbmm_(transform.expand(len(tap_grad), -1, -1), filter_grad)


def _transform_windows(windows: Tensor, matrix: Tensor) -> Tensor:
    """Return `matrix @ window @ matrix.T` for each window, as (element, tile, channel)."""
    output_size, input_size = matrix.shape
    elements = windows.view(input_size, input_size, -1)
    for _ in ("rows", "columns"):
        elements = _multiply_matrices(matrix, elements.transpose(0, 1))
    return elements.view(output_size**2, -1, windows.shape[-1])


def _multiply_matrices(matrix: Tensor, matrices: Tensor) -> Tensor:
    """Return `matrix @ matrices`. That operator would copy a strided batch."""
    return torch.bmm(matrix.expand(len(matrices), -1, -1), matrices)


def _gather_windows(feature_map: Tensor, margin: int) -> Tensor:
    """Return the pixels of each window as rows, in the order (element, tile, image)."""
    image_count, _, height, width = feature_map.shape
    row_indices, padding_indices = _get_window_rows(image_count, height, width, margin)
    windows = _flatten_pixels(feature_map).flatten(0, 1).index_select(0, row_indices)
    return windows.index_fill_(0, padding_indices, 0)


def _flatten_pixels(tensor: Tensor) -> Tensor:
    """Return (N, C, H, W) as (N, H × W, C), which is a view of a channels-last tensor."""
    return tensor.permute(0, 2, 3, 1).flatten(1, 2)


@functools.lru_cache(_MAX_CACHED_SHAPES)
def _get_window_rows(
    image_count: int, height: int, width: int, margin: int
) -> tuple[Tensor, Tensor]:
    """Return the source of each row of `_gather_windows`, and the indices of the padding rows."""
    pixel_indices = torch.tensor(winograd.compute_window_indices(height, width, margin))[:, None]
    row_indices = pixel_indices.clamp(min=0) + torch.arange(image_count) * height * width
    is_padding = (pixel_indices < 0).expand_as(row_indices)
    return row_indices.flatten(), is_padding.flatten().nonzero().flatten()


@functools.lru_cache(_MAX_CACHED_SHAPES)
def _get_tiled_rows(image_count: int, height: int, width: int) -> Tensor:
    """Return the row of the output tiles that holds each pixel, in the order (image, pixel)."""
    tiled_indices = torch.tensor(winograd.compute_tiled_indices(height, width))
    return (tiled_indices * image_count + torch.arange(image_count)[:, None]).flatten()
