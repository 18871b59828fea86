"""Compute and cache the perceptual hashes of images' main faces, for the leakage checks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kinbase.alignment.cropper import Cropper
from kinbase.cache.key_value import KeyValueStore
from kinbase.constants import CROP_SHAPE
from kinbase.data.images.collection import ImageCollection
from kinbase.io.hashing import compute_fingerprint
from kinbase.leakage.perceptual_hashes import (
    HASH_BYTES,
    compute_hash_variants,
    compute_perceptual_hashes,
)
from kinbase.progress import track_progress


class _HashEntry(NamedTuple):
    packed_bits: bytes

    def to_bytes(self) -> bytes:
        return self.packed_bits


def hash_main_faces(collection: ImageCollection, cropper: Cropper, use_cache: bool) -> np.ndarray:
    """Return the perceptual hash of each image's main crop, as uint8 of shape (N, 32)."""
    return _hash_main_crops(collection, cropper, use_cache, "prints", compute_perceptual_hashes)


def hash_main_face_variants(
    collection: ImageCollection, cropper: Cropper, use_cache: bool
) -> np.ndarray:
    """Return the hash variants of each image's main crop, as uint8 of shape (N, V, 32)."""
    hashes = _hash_main_crops(collection, cropper, use_cache, "variants", compute_hash_variants)
    return hashes.reshape(len(hashes), -1, HASH_BYTES)


def _hash_main_crops(
    collection: ImageCollection,
    cropper: Cropper,
    use_cache: bool,
    cache_name: str,
    hash_crops: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    images = cropper.classify_images(collection)
    cropper_tags = [cropper.get_cache_tag(size, assume_aligned=True) for size in (CROP_SHAPE, None)]
    cache = KeyValueStore(compute_fingerprint(cache_name, cropper_tags), _HashEntry, use_cache)
    keys = [f"{content_hash}/{assume_aligned}" for _, content_hash, assume_aligned in images]
    entries = cache.get_many(keys)

    uncached_images = {
        key: image for key, image in zip(keys, images, strict=True) if key not in entries
    }
    uncached_keys = [*uncached_images]
    with track_progress("Looking for training faces", len(uncached_keys)) as advance:
        for chunk in cropper.crop_images([*uncached_images.values()]):
            hashes = hash_crops(chunk.crops)
            new_entries = {
                uncached_keys[index]: _HashEntry(packed_bits.tobytes())
                for index, packed_bits in zip(chunk.indices, hashes, strict=True)
            }
            cache.put_many(new_entries.items())
            entries |= new_entries
            advance(len(new_entries))
    return stack_hashes([entries[key].packed_bits for key in keys])


def stack_hashes(hashes: Sequence[bytes]) -> np.ndarray:
    """Return hashes of equal length as the rows of a uint8 array."""
    return np.frombuffer(b"".join(hashes), np.uint8).reshape(len(hashes), -1)
