"""The cache of a network's intermediate outputs, which take about 100 KB for each face."""

import itertools
import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from kinbase.cache.blobs import Blob, BlobStore
from kinbase.cache.directories import get_cache_directory
from kinbase.errors import ArgumentError
from kinbase.io.temporary_arrays import concatenate_on_disk
from kinbase.progress import logger

_LIMIT_VARIABLE = "KINBASE_FROZEN_GIB"
_DEFAULT_LIMIT_GIB = 8


class ActivationStore:
    """Stores large arrays within a size limit.

    Args:
        enabled: If False, nothing is read from the cache or written to it.
        scratch_directory: Where an array that is not cached lies while it is in use. By default,
            the system's temporary directory.
    """

    def __init__(self, enabled: bool, scratch_directory: Path | None = None) -> None:
        self._store = BlobStore(get_cache_directory(), ".frozen", private=True)
        self._enabled = enabled
        self._scratch_directory = scratch_directory or Path(tempfile.gettempdir())

    def load(self, key: str) -> Blob | None:
        """Return the blob of `key`, or None if it is not cached."""
        return self._store.load(key) if self._enabled else None

    def save(
        self,
        key: str,
        chunks: Iterator[np.ndarray],
        row_count: int,
        metadata: Mapping[str, ArrayLike] | None = None,
    ) -> np.ndarray:
        """Return the `row_count` rows of `chunks` as a memory map, and cache them if they fit.

        `BlobStore.save` describes the other arguments.
        """
        first_chunk = next(chunks)
        chunks = itertools.chain([first_chunk], chunks)
        if self._enabled and self._reserve(first_chunk[0].nbytes * row_count):
            return self._store.save(key, chunks, metadata)
        return concatenate_on_disk(chunks, self._scratch_directory)

    def _reserve(self, byte_count: int) -> bool:
        limit_bytes = _read_limit_bytes()
        if byte_count > limit_bytes:
            logger.info(
                "The frozen layers' output is not cached: that requires %s=%d.",
                _LIMIT_VARIABLE,
                math.ceil(byte_count / 2**30),
            )
            return False
        return self._store.reserve(byte_count, limit_bytes)


def _read_limit_bytes() -> float:
    limit_gib = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GIB
    try:
        return float(limit_gib) * 2**30
    except ValueError:
        raise ArgumentError(
            f"{_LIMIT_VARIABLE} must be a number of GiB, such as {_DEFAULT_LIMIT_GIB}; "
            f"got {limit_gib!r}."
        ) from None
