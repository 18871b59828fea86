"""Convert every pixel format to opaque RGB with 8 bits a sample."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL import Image

_BACKGROUND_COLOR = "white"  # as a viewer or a printer shows transparent pixels

# A file does not say which values are black and white: a 32-bit file may hold 8-bit values. These
# are the conventional ranges, the narrowest first.
_INTEGER_RANGES = (
    (0, 2**8 - 1),
    (-(2**7), 2**7 - 1),
    (0, 2**10 - 1),
    (0, 2**12 - 1),
    (0, 2**16 - 1),
    (-(2**15), 2**15 - 1),
    (0, 2**24 - 1),
    (0, 2**31 - 1),
    (0, 2**32 - 1),
    (-(2**31), 2**31 - 1),
)
_FLOAT_RANGES = ((0, 1), (-1, 1), *_INTEGER_RANGES)
_MAX_OVERSHOOT = 0.2  # of a range's width; resampling and sharpening leave such values
_MIN_USED_FRACTION = 1 / 16  # of a range's upper limit
_OUTLIER_PERCENT = 0.1

TIFF_UNSIGNED = 1
_TIFF_SIGNED = 2
_TIFF_WHITE_IS_ZERO = 0


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` in mode RGB, with transparent pixels composited over white."""
    from PIL import Image

    samples = _scale_gray_samples(image)
    if samples is not None:
        image = Image.fromarray(samples)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    foreground = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    composite = Image.new("RGB", image.size, _BACKGROUND_COLOR)
    composite.paste(foreground, mask=foreground)
    return composite


def scale_to_uint8(samples: np.ndarray) -> np.ndarray:
    """Map integer or floating-point samples from their inferred range to 0..255. NaN gives 0."""
    black, white = _infer_range(samples)
    scaled = samples.astype(np.float32)
    scaled -= black
    scaled *= 256 / (white - black)
    return np.nan_to_num(scaled, copy=False).clip(0, 255).astype(np.uint8)


def _infer_range(samples: np.ndarray) -> tuple[float, float]:
    """Return the first conventional range that suits `samples`, or else their own range."""
    is_float = samples.dtype.kind == "f"
    values = samples[np.isfinite(samples)] if is_float else samples
    if not values.size:
        return 0, 1
    minimum = float(values.min())
    maximum = float(values.max())
    type_maximum = np.inf if is_float else np.iinfo(samples.dtype).max
    for black, range_maximum in _FLOAT_RANGES if is_float else _INTEGER_RANGES:
        white = min(range_maximum, type_maximum)
        margin = _MAX_OVERSHOOT * (white - black)
        is_contained = black - margin <= minimum and maximum <= white + margin
        if is_contained and max(-minimum, maximum) >= _MIN_USED_FRACTION * white:
            return black, white
    low, high = np.percentile(values, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT]).tolist()
    return low, high if high > low else max(maximum, low + 1)


def _scale_gray_samples(image: Image.Image) -> np.ndarray | None:
    """Return the 8-bit samples of a grey image that Pillow would clip or wrap, or else None."""
    from PIL.ExifTags import Base

    tiff_tags = getattr(image, "tag_v2", None)
    sample_format = tiff_tags.get(Base.SampleFormat, [TIFF_UNSIGNED])[0] if tiff_tags else None
    if image.mode == "L" and sample_format == _TIFF_SIGNED:
        return scale_to_uint8(np.asarray(image).view(np.int8))
    if not image.mode.startswith(("I", "F")):
        return None
    samples = np.asarray(image)
    if image.mode == "I" and sample_format == TIFF_UNSIGNED:
        samples = samples.view(np.uint32)
    elif tiff_tags and sample_format == _TIFF_SIGNED and tiff_tags[Base.BitsPerSample][0] == 16:
        samples = samples.astype(np.int16)
    gray = scale_to_uint8(samples)
    if tiff_tags and tiff_tags.get(Base.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO:
        gray = 255 - gray
    if "transparency" in image.info:
        gray[samples == image.info["transparency"]] = 255
    return gray
