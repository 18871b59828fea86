"""An index of file hashes, so that an unchanged file is not read again.

A file is unchanged while its signature is: its inode, size, mtime and ctime. The ctime advances
with every write, and no program can set it back.
"""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from kinbase.cache.blobs import BlobStore
from kinbase.cache.directories import get_cache_directory, get_home_directory
from kinbase.errors import FileAccessError
from kinbase.io.hashing import compute_fingerprint, hash_files

# A newer file is not indexed. Some file systems have two-second timestamps, so a second edit might
# not change its signature.
MIN_FILE_AGE_SECONDS = 3.0
_HAS_CTIME = os.name == "posix"  # on Windows, `st_ctime` is the creation time
_MIN_INDEXED_MODEL_BYTES = 1 << 23
_INDEX_SUFFIX = ".hashes"


class FileHashIndex:
    """The recorded hashes of the files below one directory.

    The index is one blob, because it is always read and written whole.

    Args:
        root: The directory that the files' names are relative to.
        store: Where the index persists, or None to keep it in memory only.
    """

    def __init__(self, root: Path, store: BlobStore | None) -> None:
        self._store = store
        self._key = compute_fingerprint(str(root.absolute()))
        self._max_ctime_ns = time.time_ns() - int(MIN_FILE_AGE_SECONDS * 1e9)
        self._is_modified = False
        blob = store.load(self._key) if store else None
        # Maps a name to "{signature} {digest}".
        self._entries: dict[str, str] = json.loads(blob.array.tobytes()) if blob else {}

    def look_up(self, name: str, path: str | Path) -> tuple[str, str | None]:
        """Return the file's current signature, and its digest if that signature is recorded.

        The signature is empty for a file that cannot be indexed.
        """
        status = os.stat(path)
        if not (_HAS_CTIME and 0 < status.st_ctime_ns < self._max_ctime_ns):
            return "", None
        signature = f"{status.st_ino},{status.st_size},{status.st_mtime_ns},{status.st_ctime_ns}"
        recorded_signature, _, digest = self._entries.get(name, "").partition(" ")
        return signature, digest if recorded_signature == signature else None

    def record(self, name: str, signature: str, digest: str) -> None:
        """Record a digest, with the `signature` that `look_up` gave before the file was read."""
        if signature:
            self._entries[name] = f"{signature} {digest}"
            self._is_modified = True

    def save(self) -> None:
        """Write the index if it has changed. A failure to write is ignored."""
        if self._store and self._is_modified:
            content = np.frombuffer(json.dumps(self._entries).encode(), np.uint8)
            with suppress(FileAccessError):
                self._store.save(self._key, [content])


def open_image_hash_index(root: Path | None, enabled: bool) -> FileHashIndex:
    """Return the index for the images below `root`. It persists only with a root and `enabled`."""
    if root is None or not enabled:
        return FileHashIndex(Path(), None)
    return FileHashIndex(root, BlobStore(get_cache_directory(), _INDEX_SUFFIX, private=True))


def hash_model_file(path: Path) -> str:
    """Return a model file's SHA-256. A large file is read only if it has changed."""
    if path.stat().st_size < _MIN_INDEXED_MODEL_BYTES:
        return hash_files(path)
    store = BlobStore(get_home_directory() / "models" / "hashes", _INDEX_SUFFIX)
    index = FileHashIndex(path.parent, store)
    signature, digest = index.look_up(path.name, path)
    if not digest:
        digest = hash_files(path)
        index.record(path.name, signature, digest)
        index.save()
    return digest
