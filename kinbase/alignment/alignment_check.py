"""Decide which images of a crop's size are already aligned faces, and so need no detection."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from kinbase.alignment.crops import extract_crop
from kinbase.cache.key_value import KeyValueStore
from kinbase.constants import ALIGNED_SHAPES
from kinbase.errors import KinbaseError
from kinbase.io.decoding import DecodedImage, ImageInput, read_header_size

_SAMPLE_SIZE = 128
_MAX_FAILURE_RATE = 0.05  # in the sample; 1% of aligned faces fail the check


class AlignmentCheck(NamedTuple):
    """The cached result of checking one image."""

    has_crop_size: bool
    is_aligned: bool

    def to_bytes(self) -> bytes:
        return bytes(self)

    @classmethod
    def from_bytes(cls, value: bytes) -> Self:
        return cls(*map(bool, value))


def find_aligned_hashes(
    images_by_hash: Mapping[str, ImageInput],
    detect_aligned_faces: Callable[[Sequence[np.ndarray]], list[bool]],
    cache: KeyValueStore[AlignmentCheck],
) -> set[str]:
    """Return the content hashes of the images to treat as aligned.

    Up to 128 images are checked one by one. For more, a sample decides for all of them. The sample
    is chosen by content hash, so that neither file names nor their order affect the result.

    Args:
        images_by_hash: The images, by content hash.
        detect_aligned_faces: Tells for each 112×112 crop whether it is an aligned face.
        cache: Earlier results, by content hash.
    """
    sample_hashes = heapq.nsmallest(_SAMPLE_SIZE, images_by_hash)
    checks = cache.get_many(sample_hashes)
    unchecked_images = {key: images_by_hash[key] for key in sample_hashes if key not in checks}
    new_checks = _check_images(unchecked_images, detect_aligned_faces)
    cache.put_many(new_checks.items())
    checks |= new_checks

    if len(images_by_hash) <= _SAMPLE_SIZE:
        return {content_hash for content_hash, check in checks.items() if check.is_aligned}
    failures = [not check.is_aligned for check in checks.values() if check.has_crop_size]
    if failures and np.mean(failures) <= _MAX_FAILURE_RATE:
        return set(images_by_hash)
    return set()


def _check_images(
    images_by_hash: Mapping[str, ImageInput],
    detect_aligned_faces: Callable[[Sequence[np.ndarray]], list[bool]],
) -> dict[str, AlignmentCheck]:
    checks = dict.fromkeys(images_by_hash, AlignmentCheck(has_crop_size=False, is_aligned=False))
    crops = {
        content_hash: crop
        for content_hash, image in images_by_hash.items()
        if (crop := _decode_if_crop_sized(image)) is not None
    }
    if crops:
        results = detect_aligned_faces([*crops.values()])
        for content_hash, is_aligned in zip(crops, results, strict=True):
            checks[content_hash] = AlignmentCheck(has_crop_size=True, is_aligned=is_aligned)
    return checks


def _decode_if_crop_sized(image: ImageInput) -> np.ndarray | None:
    try:
        has_crop_size = read_header_size(image) in ALIGNED_SHAPES
        return extract_crop(DecodedImage(image), None) if has_crop_size else None
    except (KinbaseError, OSError):
        return None  # the stage that needs its pixels reports the error
