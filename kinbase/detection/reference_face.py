"""A drawn face with known landmarks, on which a detector's output can be checked."""

import functools
from typing import NamedTuple

import numpy as np

from kinbase.detection.geometry import ARCFACE_TEMPLATE, resize_image

# The image spans this many pixels of an aligned crop, and starts at this (x, y) of the crop.
_EXTENT = 176
_ORIGIN = np.array([-32, -28])
_SYMMETRY_AXIS = 56
_BACKGROUND_COLOR = (150, 160, 170)


class _Ellipse(NamedTuple):
    """A shape that is painted with its mirror image. Lengths are in pixels of an aligned crop."""

    axis_distance: float
    center_y: float
    radius_x: float
    radius_y: float
    edge_width: float
    color: tuple[int, int, int]


_ELLIPSES = (
    _Ellipse(0, 160, 75, 34, 2, (50, 60, 90)),  # shoulders
    _Ellipse(0, 115, 25, 28, 2, (160, 115, 95)),  # neck
    _Ellipse(0, 34, 47, 46, 3, (50, 38, 30)),  # hair
    _Ellipse(41, 63, 5, 12, 1, (180, 130, 110)),  # ears
    _Ellipse(0, 62, 40, 55, 1.5, (185, 138, 115)),  # head
    _Ellipse(0, 60, 31, 47, 8, (220, 175, 150)),  # lit skin
    _Ellipse(17, 50, 13, 8, 5, (160, 115, 98)),  # eye sockets
    _Ellipse(19, 41, 12, 2.2, 1.5, (75, 55, 45)),  # brows
    _Ellipse(17.6, 51, 8.5, 3.8, 1, (70, 50, 45)),  # eyelashes
    _Ellipse(17.6, 52, 7, 2.6, 0.7, (205, 195, 190)),  # sclerae
    _Ellipse(17.6, 51.6, 3.5, 3.3, 0.7, (45, 32, 28)),  # irises
    _Ellipse(0, 75, 11, 5.5, 3, (165, 115, 98)),  # nose shadow
    _Ellipse(0, 65, 4.5, 10, 3, (232, 188, 165)),  # nose
    _Ellipse(5, 77, 3, 1.5, 1, (90, 55, 48)),  # nostrils
    _Ellipse(0, 100, 9, 2.5, 3, (175, 128, 108)),  # shadow below the lips
    _Ellipse(0, 93, 14, 4.8, 1.5, (180, 110, 103)),  # lips
    _Ellipse(0, 92.3, 15, 1.1, 0.8, (95, 50, 48)),  # mouth
)


def draw_reference_face(side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a square RGB uint8 portrait of `side` pixels, and its five landmarks."""
    landmarks = (ARCFACE_TEMPLATE - _ORIGIN + 0.5) * side / _EXTENT - 0.5
    return resize_image(_paint_ellipses(), side, side), landmarks


@functools.cache
def _paint_ellipses() -> np.ndarray:
    y, x = np.indices((_EXTENT, _EXTENT), np.float32) + _ORIGIN[::-1, None, None]
    pixels = np.full((_EXTENT, _EXTENT, 3), _BACKGROUND_COLOR, np.float32)
    for ellipse in _ELLIPSES:
        relative_distance = np.hypot(
            (abs(x - _SYMMETRY_AXIS) - ellipse.axis_distance) / ellipse.radius_x,
            (y - ellipse.center_y) / ellipse.radius_y,
        )
        depth = (1 - relative_distance) * min(ellipse.radius_x, ellipse.radius_y)
        opacity = (1 + np.tanh(depth / ellipse.edge_width)) / 2
        pixels += opacity[..., None] * (ellipse.color - pixels)
    return pixels.astype(np.uint8)
