"""The five-point similarity warp onto ArcFace's 112×112 template, and image resizing."""

import numpy as np

from kinbase.constants import CROP_SIZE
from kinbase.io.decoding import ImageSize
from kinbase.io.opencv import cv2

# The (x, y) of the eyes, the nose tip and the mouth corners, from left to right in the image.
ARCFACE_TEMPLATE = np.array(
    [
        [38.2946, 51.6963],
        [73.5318, 51.5014],
        [56.0252, 71.7366],
        [41.5493, 92.3655],
        [70.7299, 92.2041],
    ]
)


def estimate_similarity_transform(
    source_points: np.ndarray, target_points: np.ndarray = ARCFACE_TEMPLATE
) -> np.ndarray:
    """Return the 2×3 least-squares rotation, scale and translation between two (K, 2) arrays."""
    # With points as complex numbers the transform is z → az + b, and the fit a linear regression.
    source = source_points @ (1, 1j)
    target = target_points @ (1, 1j)
    centered_source = source - source.mean()
    a = np.vdot(centered_source, target) / np.vdot(centered_source, centered_source)
    b = target.mean() - a * source.mean()
    return np.array([[a.real, -a.imag, b.real], [a.imag, a.real, b.imag]])


def get_transform_scale(transform: np.ndarray) -> float:
    """Return the scale factor of a 2×3 similarity transform."""
    return float(np.hypot(*transform[0, :2]))


def transform_points(points: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """Apply a 2×3 affine transform to points of shape (K, 2)."""
    return np.asarray(points @ transform[:, :2].T + transform[:, 2])


def rescale_points(points: np.ndarray, full_size: ImageSize, pixels: np.ndarray) -> np.ndarray:
    """Map points in an image of `full_size` to `pixels`, a resized copy of that image."""
    return np.asarray((points + 0.5) * pixels.shape[1::-1] / full_size - 0.5)


def warp_face(
    image: np.ndarray,
    landmarks: np.ndarray,
    template: np.ndarray = ARCFACE_TEMPLATE,
    output_size: int = CROP_SIZE,
) -> np.ndarray:
    """Return the square crop of `image` in which `landmarks` lie nearest to `template`."""
    transform = estimate_similarity_transform(landmarks, template)
    factor = min(int(1 / get_transform_scale(transform)), *image.shape[:2])
    if factor > 1:
        # warpAffine has no low-pass filter and would alias a large face, so downsample first.
        region, origin = _extract_source_region(image, transform, output_size, factor)
        image = cv2.resize(region, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
        downsampled_landmarks = (landmarks - origin + 0.5) / factor - 0.5
        transform = estimate_similarity_transform(downsampled_landmarks, template)
    return cv2.warpAffine(image, transform, (output_size, output_size))


def _extract_source_region(
    image: np.ndarray, transform: np.ndarray, output_size: int, cell_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the region that the warp samples, snapped to a grid, and its top left (x, y)."""
    output_corners = output_size * np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    source_corners = np.linalg.solve(transform[:, :2], (output_corners - transform[:, 2]).T)
    corner_cells = source_corners // cell_size
    cell_counts = np.array(image.shape[1::-1]) // cell_size
    start = (corner_cells.min(1) - 1).clip(0, cell_counts - 1).astype(int) * cell_size
    stop = np.maximum((corner_cells.max(1).astype(int) + 2) * cell_size, start + cell_size)
    return image[start[1] : stop[1], start[0] : stop[0]], start


def resize_image(image: np.ndarray, width: int = CROP_SIZE, height: int = CROP_SIZE) -> np.ndarray:
    """Resize by area averaging if the width shrinks, and bilinearly otherwise."""
    if image.shape[:2] == (height, width):
        return image
    interpolation = cv2.INTER_AREA if image.shape[1] > width else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=interpolation)
