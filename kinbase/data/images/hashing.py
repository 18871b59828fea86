"""Content hashes of a collection. A new file is read once, and an unchanged file not at all."""

from collections.abc import Callable, Sequence
from itertools import batched, chain
from pathlib import Path
from typing import Any, NamedTuple

from kinbase.cache.file_hashes import open_image_hash_index
from kinbase.concurrency import map_in_processes, should_use_processes
from kinbase.data.images.collection import ImageCollection
from kinbase.errors import KinbaseError
from kinbase.io.decoding import ImageInput, LoadedFile, read_image_bytes
from kinbase.io.hashing import hash_bytes
from kinbase.io.images import hash_image

# Takes the index of an unreadable image, and the exception that reading it raised.
ImageErrorHandler = Callable[[int, Exception], None]

_MAX_RETAINED_BYTES = 128 << 20  # files beyond this total are read again when they are decoded
_FILES_PER_TASK = 512


class HashedImages(NamedTuple):
    """A collection's images and their content hashes.

    Attributes:
        images: The images. A file that had to be read keeps its bytes, up to a memory limit.
        hashes: The hash of each image, or "" if it is unreadable.
    """

    images: list[ImageInput]
    hashes: list[str]


def hash_images(
    collection: ImageCollection, use_cache: bool, on_error: ImageErrorHandler | None = None
) -> HashedImages:
    """Compute the content hash of each image in `collection`.

    Args:
        collection: The images.
        use_cache: Whether to read and update the persistent index of file hashes.
        on_error: Called for each unreadable file. If None, the exception propagates.
    """
    hash_index = open_image_hash_index(collection.root, use_cache)
    images = list(collection.images)
    hashes = [""] * len(images)
    unindexed_signatures: dict[int, str] = {}
    for index, (name, image) in enumerate(zip(collection.names, collection.images, strict=True)):
        if not isinstance(image, str | Path):
            hashes[index] = hash_image(image)
            continue
        try:
            signature, image_hash = hash_index.look_up(name, image)
        except OSError:  # reading the file reports it
            signature, image_hash = "", None
        if image_hash:
            hashes[index] = image_hash
        else:
            unindexed_signatures[index] = signature

    if should_use_processes(len(unindexed_signatures)):
        tasks = batched([images[index] for index in unindexed_signatures], _FILES_PER_TASK)
        results = chain.from_iterable(map_in_processes(_try_hash_images, [*tasks]))
        for index, image_hash in zip(unindexed_signatures, results, strict=True):
            hashes[index] = image_hash

    bytes_read = 0
    for index, signature in unindexed_signatures.items():
        if not hashes[index]:
            path: Any = images[index]
            try:
                content = read_image_bytes(path)
            except (KinbaseError, OSError) as error:
                if on_error is None:
                    raise
                on_error(index, error)
                continue
            hashes[index] = hash_bytes(content)
            bytes_read += len(content)
            if bytes_read < _MAX_RETAINED_BYTES:
                images[index] = LoadedFile(path, content)
        hash_index.record(collection.names[index], signature, hashes[index])
    hash_index.save()
    return HashedImages(images, hashes)


def _try_hash_images(images: Sequence[ImageInput]) -> list[str]:
    """Return empty hashes if a file is unreadable, so that the main process reports it."""
    try:
        return [hash_image(image) for image in images]
    except (KinbaseError, OSError):
        return [""] * len(images)
