"""Extract an aligned crop from a decoded image, and measure a crop's quality.

OpenCV is imported on first use, so that a run on cached embeddings never loads it.
"""

import numpy as np

from kinbase.constants import CROP_SIZE
from kinbase.io.decoding import DecodedImage

_MAX_UPSAMPLING = 1.3  # beyond this factor, a JPEG is decoded again at a higher resolution
_BLOCK_SIZE = 8
_MIN_BLOCK_STD = 1
_MIN_BLOCK_STD_RATIO = 0.3  # to the standard deviation of single pixels
_BROWS_TO_LIPS = np.s_[38:100, 28:84]


def extract_crop(
    image: DecodedImage, landmarks: np.ndarray | None, size: int = CROP_SIZE
) -> np.ndarray:
    """Return an aligned crop, decoding `image` at no higher a resolution than it needs.

    Args:
        image: The source image.
        landmarks: The face's five (x, y) in the full-size image, or None to resize the whole image.
        size: The crop's side. It shows the same region of the face at any size.
    """
    from kinbase.detection import geometry

    if landmarks is None:
        return geometry.resize_image(image.get_pixels(2 * CROP_SIZE), size, size)
    crop_scale = geometry.get_transform_scale(geometry.estimate_similarity_transform(landmarks))
    pixels = image.get_pixels(image.long_side * crop_scale / _MAX_UPSAMPLING)
    template = geometry.ARCFACE_TEMPLATE
    if size != CROP_SIZE:
        template = (template + 0.5) * size / CROP_SIZE - 0.5
    landmarks = geometry.rescale_points(landmarks, image.size, pixels)
    return geometry.warp_face(pixels, landmarks, template, size)


def is_blank_or_noise(crop: np.ndarray) -> bool:
    """Return whether a crop has too little low-frequency contrast to be a face."""
    from kinbase.io.opencv import cv2  # six times as fast as NumPy, for arrays this small

    green = crop[::2, ::2, 1].astype(np.float32)
    block_count = CROP_SIZE // _BLOCK_SIZE
    block_means = cv2.resize(green, (block_count, block_count), interpolation=cv2.INTER_AREA)
    block_std = cv2.meanStdDev(block_means)[1].item()
    pixel_std = cv2.meanStdDev(green)[1].item()
    return bool(block_std <= _MIN_BLOCK_STD or block_std <= _MIN_BLOCK_STD_RATIO * pixel_std)


def compute_sharpness(crop: np.ndarray) -> float:
    """Return the ratio of a fine to a coarse difference of Gaussians, over the inner face."""
    from kinbase.io.opencv import cv2

    gray = cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY).astype(np.float32)
    fine, medium, coarse = (
        cv2.GaussianBlur(gray, (0, 0), sigma)[_BROWS_TO_LIPS] for sigma in (1, 2, 8)
    )
    return float(abs(fine - medium).mean() / (abs(medium - coarse).mean() + 1))
