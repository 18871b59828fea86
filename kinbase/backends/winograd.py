"""The matrices and the tiling of Winograd's convolution F(7×7, 3×3), for both CPU engines.

A tile of 7×7 outputs takes 81 multiplications for each pair of channels, instead of 441, and the
feature maps of face networks (7, 14, 28, 56, 112) are whole numbers of tiles. For a 9×9 window `d`
of the input and a filter `g`, the tile is `A @ ((G @ g @ G.T) * (B @ d @ B.T)) @ A.T`. Each of the
two factors in the middle is called a spectrum.

A filter's spectrum is nine times its size, so it is computed for each batch and never stored.
"""

import math
import platform
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kinbase.backends.openvino_runtime import cpu_supports_bf16

TILE_SIZE = 7
WINDOW_SIZE = TILE_SIZE + 2
SPECTRUM_SIZE = WINDOW_SIZE**2

# With infinity, these interpolation points give a relative error near 1e-5 in float32.
_POINTS = np.array([0.25, -0.25, 0.7, -0.7, 1.2, -1.2, 2.2, -2.2])
# Below any of these limits, the transforms cost about as much as they save.
_MIN_CHANNEL_COUNT = 64
_MIN_TILES_PER_BATCH = 16
_MIN_TILE_COVERAGE = 0.7


def _build_evaluation_matrix(term_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at `_POINTS` and at infinity."""
    return np.vstack([np.vander(_POINTS, term_count, increasing=True), np.eye(term_count)[-1]])


# B, A and the Kronecker square of G. Correlation is the transpose of polynomial multiplication.
INPUT_TRANSFORM = np.linalg.inv(_build_evaluation_matrix(WINDOW_SIZE)).T.astype(np.float32, "C")
OUTPUT_TRANSFORM = _build_evaluation_matrix(TILE_SIZE).T.astype(np.float32, "C")
FILTER_TRANSFORM = np.kron(*[_build_evaluation_matrix(3)] * 2).astype(np.float32)


def cpu_prefers_winograd() -> bool:
    """Return whether this is an x86-64 CPU without bf16, in which direct convolution is faster."""
    return platform.machine().lower() in ("x86_64", "amd64") and not cpu_supports_bf16()


def is_winograd_faster(input_shape: Sequence[int], filter_shape: Sequence[int]) -> bool:
    """Return whether a dense convolution with stride, padding and dilation 1 gains in float32.

    Args:
        input_shape: (images, input channels, height, width).
        filter_shape: (output channels, input channels, kernel height, kernel width).
    """
    image_count, _, height, width = input_shape
    tile_count = _count_tiles(height) * _count_tiles(width)
    return (
        tuple(filter_shape[2:]) == (3, 3)
        and min(filter_shape[:2]) >= _MIN_CHANNEL_COUNT
        and image_count * tile_count >= _MIN_TILES_PER_BATCH
        and height * width >= _MIN_TILE_COVERAGE * tile_count * TILE_SIZE**2
    )


def compute_window_indices(height: int, width: int, margin: int) -> np.ndarray:
    """Return the row-major index of each pixel of each tile, or -1 outside the feature map.

    The result is flat, in the order (row in tile, column in tile, tile).

    Args:
        height: The height of the feature map.
        width: Its width.
        margin: The number of pixels around each tile to include: 1 for a window, or 0.
    """
    pad_widths = [(margin, margin + -length % TILE_SIZE) for length in (height, width)]
    pixel_indices = np.arange(height * width).reshape(height, width)
    padded_indices = np.pad(pixel_indices, pad_widths, constant_values=-1)
    windows = sliding_window_view(padded_indices, (TILE_SIZE + 2 * margin,) * 2)
    return windows[::TILE_SIZE, ::TILE_SIZE].transpose(2, 3, 0, 1).ravel()


def compute_tiled_indices(height: int, width: int) -> np.ndarray:
    """Return where each pixel is among the tiles: the inverse of `compute_window_indices`."""
    return compute_window_indices(height, width, 0).argsort()[-height * width :]


def _count_tiles(length: int) -> int:
    return math.ceil(length / TILE_SIZE)
