"""Decode and check many already aligned images on all cores.

For a 112×112 image, Python takes longer than the decoder, so threads would not help.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np

from kinbase.alignment.cropper import CropChunk, CroppedImage, Cropper, InputImage
from kinbase.alignment.settings import Settings
from kinbase.concurrency import map_in_processes, should_use_processes
from kinbase.errors import KinbaseError
from kinbase.io.decoding import ImageSize, read_header_size

_IMAGES_PER_TASK = 256


class _TaskCrops(NamedTuple):
    """A worker's result. One array of crops is much faster to transfer than one for each image."""

    sizes: list[ImageSize]
    face_counts: list[int]
    crops: np.ndarray

    def to_chunk(self, first_index: int) -> CropChunk:
        images = [
            CroppedImage(index, size, [], face_count, [crop])
            for index, (size, face_count, crop) in enumerate(zip(*self, strict=True), first_index)
        ]
        return CropChunk(images, self.crops)


def can_crop_in_processes(images: Sequence[InputImage]) -> bool:
    """Return whether `crop_images_in_parallel` uses worker processes for `images`."""
    return should_use_processes(len(images)) and all(
        assume_aligned and not isinstance(image, np.ndarray) for image, _, assume_aligned in images
    )


def crop_images_in_parallel(cropper: Cropper, images: Sequence[InputImage]) -> Iterator[CropChunk]:
    """Yield the crops of `cropper.crop_images(images)`."""
    if not can_crop_in_processes(images):
        yield from cropper.crop_images(images)
        return
    tasks = list(batched(images, _IMAGES_PER_TASK))
    results = map_in_processes(partial(_crop_without_detection, cropper.settings), tasks)
    for task_index, task_crops in enumerate(results):
        offset = task_index * _IMAGES_PER_TASK
        if task_crops:
            yield task_crops.to_chunk(offset)
            continue
        for chunk in cropper.crop_images(tasks[task_index]):
            yield replace(
                chunk,
                images=[
                    image._replace(input_index=offset + image.input_index) for image in chunk.images
                ],
            )


def _crop_without_detection(settings: Settings, images: Sequence[InputImage]) -> _TaskCrops | None:
    """Return None if the main process must run its detector, or report an unreadable file."""
    try:
        cropper = Cropper(settings)
        if not settings.aligned and any(
            cropper.needs_detection(read_header_size(input_image.image), assume_aligned=True)
            for input_image in images
        ):
            return None
        chunks = list(cropper.crop_images(images))
    except (KinbaseError, OSError):
        return None
    return _TaskCrops(
        sizes=[image.size for chunk in chunks for image in chunk.images],
        face_counts=[image.face_count for chunk in chunks for image in chunk.images],
        crops=chunks[0].crops if len(chunks) == 1 else np.vstack([chunk.crops for chunk in chunks]),
    )
