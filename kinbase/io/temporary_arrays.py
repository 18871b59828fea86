"""Disk-backed temporary arrays, for data that may not fit in memory."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from kinbase.errors import FileAccessError


def concatenate_on_disk(chunks: Iterable[np.ndarray], directory: Path) -> np.ndarray:
    """Concatenate arrays on axis 0 into a copy-on-write memory map.

    The file has no name, so its space is freed however the process ends.

    Args:
        chunks: At least one array. All have the same dtype and trailing dimensions.
        directory: A directory on the file system to use.

    Raises:
        FileAccessError: The disk is full.
    """
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        for chunk in chunks:
            try:
                chunk.tofile(file)
            except OSError:
                raise FileAccessError(
                    f"The disk of {directory} is full: free space on it."
                ) from None
        return np.memmap(file, chunk.dtype, "c").reshape(-1, *chunk.shape[1:])
