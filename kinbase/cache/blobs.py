"""A store for a few large arrays, each in its own memory-mapped file, with LRU eviction."""

import shutil
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from zlib_ng import zlib_ng  # its CRC-32 is four times as fast as the standard one

from kinbase.cache.directories import create_private_directory
from kinbase.errors import FileAccessError
from kinbase.io.atomic import remove_partial_files, replace_atomically


class Blob(NamedTuple):
    """A stored array, as a copy-on-write memory map, and the small arrays saved with it."""

    array: np.ndarray
    metadata: dict[str, np.ndarray]


@dataclass(frozen=True)
class BlobStore:
    """A persistent cache of arrays that several processes can share.

    A blob is a raw data file, `{key}{suffix}`, and a header file, `{key}{suffix}.npz`. The header
    has the data's dtype, shape and CRC-32, and the caller's metadata.

    Attributes:
        directory: The location of the files. It is created on the first write.
        suffix: The data files' suffix. Stores with different suffixes can share a directory.
        private: Deny other users access to `directory`.
    """

    directory: Path
    suffix: str
    private: bool = False

    def load(self, key: str) -> Blob | None:
        """Return the blob of `key`, or None if it is missing, corrupt or inaccessible."""
        data_path = self._get_data_path(key)
        try:
            with np.load(_get_header_path(data_path)) as archive:
                header = dict(archive)
            dtype = str(header.pop("_dtype"))
            shape = tuple(header.pop("_shape"))
            array = np.memmap(data_path, dtype, "c", shape=shape)
            if zlib_ng.crc32(array.data) != header.pop("_checksum"):
                return None
        except Exception:  # a corrupt archive can raise almost any type
            return None
        with suppress(OSError):  # a read-only cache still gives hits
            data_path.touch()  # eviction orders blobs by modification time
        return Blob(array, header)

    def reserve(self, size: int, max_bytes: float) -> bool:
        """Evict the least recently used blobs until `size` more bytes fit within `max_bytes`.

        Returns:
            Whether a blob of `size` bytes should be saved. It may take up to half of the free disk
            space.
        """
        if size > max_bytes:
            return False
        try:
            self._create_directory()
            self._evict(max_bytes - size)
            return shutil.disk_usage(self.directory).free > 2 * size
        except OSError:
            return False

    def save(
        self,
        key: str,
        chunks: Iterable[np.ndarray],
        metadata: Mapping[str, ArrayLike] | None = None,
    ) -> np.ndarray:
        """Store the concatenation of `chunks`, and return it as a copy-on-write memory map.

        Args:
            key: The blob's file stem.
            chunks: At least one C-contiguous array. All have the same dtype and trailing
                dimensions, and only one is needed in memory at a time.
            metadata: Small arrays to store with the blob. They are read after `chunks` is
                exhausted, so the generator of `chunks` may fill them.

        Raises:
            FileAccessError: The files cannot be written.
        """
        data_path = self._get_data_path(key)
        header_path = _get_header_path(data_path)
        # With the store's suffix, a killed process's partial file is counted and evicted too.
        partial_path = self._get_data_path(f"partial-{uuid.uuid4().hex}")
        try:
            self._create_directory()
            array, checksum = _write_chunks(partial_path, chunks)
            with suppress(OSError):  # another process has evicted it, or has the target open
                partial_path.replace(data_path)
            remove_partial_files(self.directory, header_path)
        except OSError as error:
            raise FileAccessError(
                f"Cannot write {data_path}: {error.strerror or error}."
            ) from error
        finally:
            with suppress(OSError):
                partial_path.unlink()

        header: dict[str, Any] = dict(metadata or {})
        header.update(_dtype=array.dtype.str, _shape=array.shape, _checksum=checksum)
        with replace_atomically(header_path, sync=False) as path, path.open("wb") as file:
            np.savez(file, **header)
        return array

    def _get_data_path(self, key: str) -> Path:
        return self.directory / f"{key}{self.suffix}"

    def _create_directory(self) -> None:
        if self.private:
            create_private_directory(self.directory)
        else:
            self.directory.mkdir(parents=True, exist_ok=True)

    def _evict(self, max_bytes: float) -> None:
        statuses = {path: path.stat() for path in self.directory.glob(f"*{self.suffix}")}
        total_bytes = sum(status.st_size for status in statuses.values())
        for path in sorted(statuses, key=lambda path: statuses[path].st_mtime):
            if total_bytes <= max_bytes:
                break
            _get_header_path(path).unlink(missing_ok=True)
            path.unlink(missing_ok=True)
            total_bytes -= statuses[path].st_size


def _get_header_path(data_path: Path) -> Path:
    return data_path.with_name(f"{data_path.name}.npz")


def _write_chunks(path: Path, chunks: Iterable[np.ndarray]) -> tuple[np.ndarray, int]:
    """Write `chunks` to `path`, and return their memory map and CRC-32."""
    checksum = 0
    row_count = 0
    with path.open("w+b") as file:
        for chunk in chunks:
            file.write(chunk.data)
            checksum = zlib_ng.crc32(chunk.data, checksum)
            row_count += len(chunk)
        file.flush()
        array = np.memmap(file, chunk.dtype, "c", shape=(row_count, *chunk.shape[1:]))
    return array, checksum
