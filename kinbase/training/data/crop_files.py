"""The image files of one split, verified up front and then decoded and aligned once."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from kinbase.alignment.cropper import Cropper
from kinbase.alignment.parallel_cropping import crop_images_in_parallel
from kinbase.cache.key_value import KeyValueStore
from kinbase.constants import CROP_SHAPE
from kinbase.data.images.collection import ImageCollection
from kinbase.data.images.hashing import HashedImages
from kinbase.io.decoding import ImageSize
from kinbase.io.hashing import compute_fingerprint
from kinbase.io.images import read_verified_sizes
from kinbase.io.temporary_arrays import concatenate_on_disk
from kinbase.progress import track_progress


class CropFiles:
    """Image files that can be loaded as aligned crops. The constructor verifies each file.

    Args:
        root: The directory of the images.
        paths: Their paths, relative to `root`.
        cropper: Aligns the images that are not crops yet.
        use_cache: Skip the verification if the same files have passed it before.

    Attributes:
        fingerprint: A hash of the paths, the contents and the alignment methods. Checkpoints
            store it.
    """

    def __init__(self, root: Path, paths: list[str], cropper: Cropper, use_cache: bool) -> None:
        collection = ImageCollection.from_directory(root, paths)
        hashed_images = cropper.hash_images(collection)
        sizes = _read_distinct_sizes(hashed_images, use_cache)
        alignment_tags = sorted({cropper.get_checkpoint_tag(size) for size in sizes})
        self._cropper = cropper
        self._images = cropper.classify_images(collection, hashed_images)
        self._manifest_no_face_mask = np.isin(paths, list(collection.no_face_names))
        content_hashes = [image.content_hash for image in self._images]
        self.fingerprint = compute_fingerprint(paths, content_hashes, alignment_tags)

    def compute_cache_key(self) -> str:
        """Hash what determines the crops: the contents and the detector, but not the paths."""
        cache_tags = [self._cropper.get_cache_tag(size, True) for size in (CROP_SHAPE, None)]
        images = [(image.content_hash, image.assume_aligned) for image in self._images]
        no_face_indices = np.flatnonzero(self._manifest_no_face_mask).tolist()
        return compute_fingerprint(images, cache_tags, no_face_indices)

    def load_crops(self, scratch_directory: Path) -> tuple[np.ndarray, np.ndarray]:
        """Align all images into an unnamed temporary file in `scratch_directory`.

        Returns:
            The memory-mapped crops, with shape (N, 112, 112, 3), and a mask of the images
            without a face.
        """
        no_face_mask = self._manifest_no_face_mask.copy()

        def generate_crops(advance: Callable[[int], None]) -> Iterator[np.ndarray]:
            for chunk in crop_images_in_parallel(self._cropper, self._images):
                no_face_mask[chunk.indices] |= chunk.face_counts == 0
                advance(len(chunk.crops))
                yield chunk.crops

        with track_progress("Reading", len(no_face_mask)) as advance:
            crops = concatenate_on_disk(generate_crops(advance), scratch_directory)
        return crops, no_face_mask


@dataclass(frozen=True)
class _DistinctSizes:
    sizes: list[ImageSize]

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls([(width, height) for width, height in json.loads(content)])

    def to_bytes(self) -> bytes:
        return json.dumps(self.sizes).encode()


def _read_distinct_sizes(hashed_images: HashedImages, use_cache: bool) -> list[ImageSize]:
    store = KeyValueStore(compute_fingerprint("sizes"), _DistinctSizes.from_bytes, use_cache)
    distinct_sizes = store.get_or_compute(
        compute_fingerprint(hashed_images.hashes),
        lambda: _DistinctSizes(list(set(read_verified_sizes(hashed_images.images)))),
    )
    return distinct_sizes.sizes
