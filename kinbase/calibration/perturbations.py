"""Change the image quality, framing or occlusion of aligned crops, but not whose face they show.

Each perturbation maps an RGB uint8 crop and a random generator to an array of the same shape,
whose values may exceed the pixel range.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from kinbase.constants import CROP_SHAPE, CROP_SIZE
from kinbase.io.opencv import cv2

type Perturbation = Callable[[np.ndarray, np.random.Generator], np.ndarray]

_MAX_BORDER_LEVEL = 12  # the black outside a warped image, after JPEG compression
_BROWS_TO_LIPS = np.s_[38:100, 28:84]
_LENS_CENTERS = ((37, 52), (75, 52))
_MASK_COLORS = {"white": (230, 230, 230), "blue": (150, 195, 225), "black": (35, 35, 40)}
_MASK_OUTLINE = np.array(
    [(14, 66), (38, 65), (56, 58), (74, 65), (98, 66), (92, 96), (72, 116), (40, 116), (20, 96)]
)


def apply_perturbation(
    crop: np.ndarray, perturb: Perturbation, rng: np.random.Generator
) -> np.ndarray:
    """Return the perturbed crop as RGB uint8."""
    return np.asarray(np.clip(perturb(crop, rng), 0, 255), np.uint8)


def measure_fine_detail(crop: np.ndarray) -> float:
    """Return the logarithm of the inner face's contrast between pixels, relative to its total."""
    gray = crop[_BROWS_TO_LIPS].mean(2)
    return float(np.log(abs(gray - _blur(gray, 0.7)).mean() / (gray.std() + 1) + 1e-3))


def _compress_jpeg(crop: np.ndarray, _: np.random.Generator, quality: int) -> np.ndarray:
    content = cv2.imencode(".jpg", crop, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return np.asarray(cv2.imdecode(content, cv2.IMREAD_COLOR))


def _blur(crop: np.ndarray, sigma: float) -> np.ndarray:
    return np.asarray(cv2.GaussianBlur(crop.astype(np.float32), (0, 0), sigma))


def _sharpen(crop: np.ndarray, _: np.random.Generator, sigma: float, gain: float) -> np.ndarray:
    return np.asarray(crop + gain * (crop - _blur(crop, sigma)))


def _sharpen_chroma(crop: np.ndarray, rng: np.random.Generator, gain: float) -> np.ndarray:
    luma = crop.mean(2, keepdims=True)
    return np.asarray(luma + _sharpen(crop - luma, rng, 1.5, gain))


def _resample(crop: np.ndarray, _: np.random.Generator) -> np.ndarray:
    """Interpolate halfway between the pixels, as a second alignment does."""
    return np.asarray(cv2.blur(crop, (2, 2)))


def _reduce_resolution(
    crop: np.ndarray, rng: np.random.Generator, size: int, quality: int = 100
) -> np.ndarray:
    small_crop = cv2.resize(crop, (size, size), interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.resize(_compress_jpeg(small_crop, rng, quality), CROP_SHAPE))


def _transform(
    crop: np.ndarray, _: np.random.Generator, scale: float = 1, offset: float = 0
) -> np.ndarray:
    """Zoom by `scale` about the centre, and move the crop down by `offset` pixels."""
    matrix = cv2.getRotationMatrix2D((CROP_SIZE / 2, CROP_SIZE / 2), 0, scale)
    matrix[1, 2] += offset
    return np.asarray(
        cv2.warpAffine(
            crop, matrix, CROP_SHAPE, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
        )
    )


def _add_border(
    crop: np.ndarray, rng: np.random.Generator, margins: tuple[int, int, int]
) -> np.ndarray:
    """Blacken about `margins` pixels at the sides, the top and the bottom, at a slight angle."""
    side, top, bottom = margins
    left, right, top, bottom = np.array([side, side, top, bottom]) + rng.integers(-3, 4, 4)
    is_inside = np.zeros(CROP_SHAPE, np.float32)
    is_inside[max(top, 0) : CROP_SIZE - bottom, max(left, 0) : CROP_SIZE - right] = 1
    rotation = cv2.getRotationMatrix2D((CROP_SIZE / 2, CROP_SIZE / 2), rng.normal(0, 5), 1)
    return np.asarray(crop * cv2.warpAffine(is_inside, rotation, CROP_SHAPE)[..., None])


def _find_border(crop: np.ndarray) -> np.ndarray:
    """Return a uint8 mask of the black regions that touch the crop's edge."""
    is_black = np.pad(crop.max(2) <= _MAX_BORDER_LEVEL, 1, constant_values=True)
    region_labels = cv2.connectedComponents(is_black.astype(np.uint8))[1]
    is_border = (region_labels == region_labels[0, 0])[1:-1, 1:-1].astype(np.uint8)
    return np.asarray(cv2.dilate(is_border, np.ones((5, 5), np.uint8)))


def _inpaint_border(crop: np.ndarray, _: np.random.Generator) -> np.ndarray:
    return np.asarray(cv2.inpaint(crop, _find_border(crop), 2, cv2.INPAINT_TELEA))


def _paint_border(crop: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Replace the border by a light backdrop."""
    opacity = _blur(_find_border(crop), 1.5)[..., None]
    color = rng.uniform(150, 240) + rng.normal(0, 15, 3)
    return np.asarray(crop * (1 - opacity) + color * opacity)


def _draw_mask(
    crop: np.ndarray, rng: np.random.Generator, color: tuple[int, int, int]
) -> np.ndarray:
    """Cover the nose and the mouth with a shaded face mask of about this RGB `color`."""
    outline = _MASK_OUTLINE + rng.normal(0, 2, _MASK_OUTLINE.shape) + rng.normal(0, 2, 2)
    region = cv2.fillPoly(np.zeros(CROP_SHAPE, np.uint8), [outline.astype(np.int32)], 1)
    folds = cv2.resize(rng.normal(1, 0.08, (14, 4)), CROP_SHAPE, interpolation=cv2.INTER_CUBIC)
    fabric = folds[..., None] * (rng.uniform(0.75, 1.05) * rng.normal(color, 8))
    opacity = _blur(region, 0.8)[..., None]
    return np.asarray(crop * (1 - opacity) + fabric * opacity)


def draw_random_mask(crop: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cover the lower face with a mask of random position, colour, shading and pattern."""

    def sample_texture(row_count: int, column_count: int) -> np.ndarray:
        noise = rng.standard_normal((row_count, column_count), np.float32)
        return np.atleast_3d(cv2.resize(noise, CROP_SHAPE, interpolation=cv2.INTER_CUBIC))

    offset = (rng.normal(0, 4), rng.uniform(-3, 10))
    outline = _MASK_OUTLINE + rng.normal(0, 3, _MASK_OUTLINE.shape) + offset
    region = cv2.fillPoly(np.zeros(CROP_SHAPE, np.uint8), [outline.astype(np.int32)], 1)
    colors = np.vstack([*_MASK_COLORS.values(), rng.uniform(20, 240, 3)])
    color = rng.uniform(0.6, 1.1) * rng.normal(colors[rng.integers(len(colors))], 8)
    shading = rng.uniform(0, 0.2) * sample_texture(4, 4)
    folds = rng.uniform(0, 0.12) * sample_texture(*rng.integers((6, 3), (28, 12)))
    pattern_contrast = rng.choice([2, 5, 10, 35])
    pattern_size = int(rng.integers(8, 40))
    pattern = pattern_contrast * sample_texture(pattern_size, pattern_size)
    fabric = color * (1 + shading + folds) + pattern
    opacity = _blur(region, rng.uniform(0.6, 2))[..., None]
    return np.asarray(crop * (1 - opacity) + fabric * opacity)


def draw_sunglasses(crop: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cover the eyes with dark lenses."""
    region = np.zeros(CROP_SHAPE, np.uint8)
    axes = (int(rng.integers(14, 19)), int(rng.integers(9, 15)))
    for center in _LENS_CENTERS:
        cv2.ellipse(region, center, axes, 0, 0, 360, 1, -1)
    cv2.line(region, (14, 47), (98, 47), 1, 2)
    opacity = rng.uniform(0.8, 1) * _blur(region, 0.7)[..., None]
    reflections = cv2.resize(rng.normal(rng.uniform(10, 45), 12, (14, 14)), CROP_SHAPE)
    return np.asarray(crop * (1 - opacity) + reflections[..., None] * opacity)


QUALITY: dict[str, Perturbation] = {
    "JPEG compression": partial(_compress_jpeg, quality=30),
    "blur": lambda crop, _: _blur(crop, 1.2),
    "skin smoothing": lambda crop, _: cv2.bilateralFilter(crop, 5, 20, 3),
    "low resolution": partial(_reduce_resolution, size=40),
    "thumbnail": partial(_reduce_resolution, size=60, quality=75),
    "fine sharpening": partial(_sharpen, sigma=0.8, gain=2),
    "coarse sharpening": partial(_sharpen, sigma=2, gain=0.8),
    "noise": lambda crop, rng: crop + rng.normal(0, 5, (*CROP_SHAPE, 1)),
    "greyscale": lambda crop, _: crop.mean(2, keepdims=True) * (1, 1, 1),
    "sepia": lambda crop, _: crop.mean(2, keepdims=True) * (1.15, 1, 0.8),
    "saturation": lambda crop, _: 1.5 * crop - 0.5 * crop.mean(2, keepdims=True),
    "warm light": lambda crop, _: crop * (1.1, 1, 0.8),
    "cold light": lambda crop, _: crop * (0.85, 1, 1.15),
    "underexposure": lambda crop, _: crop * 0.6,
    "overexposure": lambda crop, _: crop * 1.35,
    "low contrast": lambda crop, _: crop * 0.6 + 80,
    "high contrast": lambda crop, _: crop * 1.35 - 45,
}
# How much of a face's surroundings the photo shows, and where a detector puts the landmarks.
FRAMING: dict[str, Perturbation] = {
    "shift down": partial(_transform, offset=3),
    "shift up": partial(_transform, offset=-3),
    "zoom in": partial(_transform, scale=1.08),
    "zoom out": partial(_transform, scale=0.93),
    "wide border": partial(_add_border, margins=(10, 12, 3)),
    "tight border": partial(_add_border, margins=(17, 26, 7)),
    "top border": partial(_add_border, margins=(3, 28, 0)),
    "inpainted border": _inpaint_border,
    "painted border": _paint_border,
}
# These apply to the sharpest crops, since a modern portrait is sharper still.
FINE_DETAIL: dict[str, Perturbation] = {
    "slight blur": lambda crop, _: _blur(crop, 0.6),
    "resampling": _resample,
    "slight JPEG compression": partial(_compress_jpeg, quality=70),
    "slight sharpening": partial(_sharpen, sigma=0.6, gain=1.5),
    "denoising": lambda crop, rng: _sharpen(cv2.bilateralFilter(crop, 5, 12, 2), rng, 0.7, 1.5),
    "chroma blur": partial(_sharpen_chroma, gain=-1),
    "chroma sharpening": partial(_sharpen_chroma, gain=1.5),
}
MASKS: dict[str, Perturbation] = {
    f"{name} mask": partial(_draw_mask, color=color) for name, color in _MASK_COLORS.items()
}
