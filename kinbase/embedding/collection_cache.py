"""The main-face embeddings of a large collection as one array, in front of the cache of entries.

Looking up 200,000 entries takes seconds, whereas mapping one file takes almost no time.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from kinbase.alignment.cropper import Cropper, InputImage
from kinbase.cache.blobs import BlobStore
from kinbase.cache.directories import get_cache_directory
from kinbase.constants import CROP_SHAPE
from kinbase.distributed import get_rank_and_world_size
from kinbase.embedding.cache import compute_embedding_cache_key
from kinbase.errors import FileAccessError
from kinbase.io.hashing import hash_bytes
from kinbase.models.loading import LoadedModel

MIN_IMAGE_COUNT = 20_000
_MAX_CACHE_BYTES = 2 << 30  # of all collections


def load_or_embed_collection(
    images: Sequence[InputImage],
    model: LoadedModel,
    cropper: Cropper,
    embed_images: Callable[[Sequence[InputImage]], tuple[np.ndarray, np.ndarray]],
) -> tuple[np.ndarray, np.ndarray]:
    """Return `embed_images(images)`, which is cached for the same contents in the same order.

    Args:
        images: The collection's images.
        model: The model that `embed_images` runs.
        cropper: The cropper that it uses, with the settings.
        embed_images: Returns the embeddings, of shape (N, D), and each image's number of faces.
    """
    settings = cropper.settings
    _, world_size = get_rank_and_world_size()
    # In a distributed run, a process with a miss would wait forever for one with a hit.
    if not settings.cache or len(images) < MIN_IMAGE_COUNT or world_size > 1:
        return embed_images(images)
    key = compute_embedding_cache_key(
        model,
        settings,
        hash_bytes("".join([image.content_hash for image in images]).encode()),
        hash_bytes(bytes([image.assume_aligned for image in images])),
        [cropper.get_cache_tag(size, assume_aligned=True) for size in (CROP_SHAPE, None)],
    )
    store = BlobStore(get_cache_directory(), ".embeddings", private=True)
    if blob := store.load(key):
        return np.asarray(blob.array), blob.metadata["face_counts"]
    embeddings, face_counts = embed_images(images)
    if store.reserve(embeddings.nbytes, _MAX_CACHE_BYTES):
        with suppress(FileAccessError):
            store.save(key, [embeddings], {"face_counts": face_counts})
    return embeddings, face_counts
