"""Read, encode, hash and verify whole images. Arrays are RGB uint8 of shape (H, W, 3)."""

from collections.abc import Sequence
from itertools import batched

import numpy as np

from kinbase.concurrency import map_in_processes, prefetch_map, should_use_processes
from kinbase.errors import format_truncated_list
from kinbase.io.decoding import (
    DecodedImage,
    ImageInput,
    ImageSize,
    UnreadableImageError,
    read_image_bytes,
)
from kinbase.io.hashing import hash_bytes

_LOSSLESS_SUFFIXES = (".png", ".webp", ".bmp", ".tif", ".tiff")
_JPEG_QUALITY = 98
_IMAGES_PER_TASK = 256


def read_image(image: ImageInput) -> np.ndarray:
    """Return the image upright, at full resolution."""
    return DecodedImage(image).get_pixels()


def encode_image(pixels: np.ndarray, suffix: str) -> bytes:
    """Encode an image in the lossless format that `suffix` names, or else as a 4:4:4 JPEG."""
    from kinbase.io.opencv import cv2

    parameters = []
    if suffix.lower() not in _LOSSLESS_SUFFIXES:
        suffix = ".jpg"
        parameters += [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY]
        parameters += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    _, buffer = cv2.imencode(suffix, cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), parameters)
    return buffer.tobytes()


def hash_image(image: ImageInput) -> str:
    """Return the content hash of a file's bytes, or of an array's shape and values."""
    if isinstance(image, np.ndarray):
        return hash_bytes(str(image.shape).encode() + image.tobytes())
    return hash_bytes(read_image_bytes(image))


def read_verified_size(image: ImageInput) -> ImageSize:
    """Return the upright size, after decoding the image at its lowest resolution to verify it."""
    return DecodedImage(image, min_side=1).size


def read_verified_sizes(images: Sequence[ImageInput]) -> list[ImageSize]:
    """Return `read_verified_size` of each image.

    Raises:
        UnreadableImageError: Some images cannot be decoded. All are checked first.
    """
    results = _read_sizes_or_errors(images)
    unreadable_names = [
        result.names for result in results if isinstance(result, UnreadableImageError)
    ]
    if unreadable_names:
        raise UnreadableImageError(format_truncated_list(unreadable_names))
    return [result for result in results if isinstance(result, tuple)]


def try_read_sizes(images: Sequence[ImageInput]) -> list[ImageSize | None]:
    """Return `read_verified_size` of each image, or None for one that cannot be decoded."""
    results = _read_sizes_or_errors(images)
    return [result if isinstance(result, tuple) else None for result in results]


def _read_sizes_or_errors(images: Sequence[ImageInput]) -> list[ImageSize | UnreadableImageError]:
    map_batches = map_in_processes if should_use_processes(len(images)) else prefetch_map
    result_batches = map_batches(_read_batch_sizes, [*batched(images, _IMAGES_PER_TASK)])
    return [result for results in result_batches for result in results]


def _read_batch_sizes(images: Sequence[ImageInput]) -> list[ImageSize | UnreadableImageError]:
    return [*map(_read_size_or_error, images)]


def _read_size_or_error(image: ImageInput) -> ImageSize | UnreadableImageError:
    try:
        return read_verified_size(image)
    except UnreadableImageError as error:
        return UnreadableImageError(str(error.names))  # without the traceback, which holds the file
