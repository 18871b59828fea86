"""Atomic file writes: a reader sees the old content or the new content, never a part."""

import errno
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kinbase.errors import FileAccessError

_PARTIAL_PREFIX = ".kinbase-"
_PARTIAL_SUFFIX = ".part"


@contextmanager
def replace_atomically(path: Path, sync: bool = True) -> Iterator[Path]:
    """Yield a hidden path to write, and rename it to `path` if the block succeeds.

    Args:
        path: The target. Missing parent directories are created.
        sync: Flush the file and its directory to disk. This is slow for thousands of files, but
            without it a power failure may leave the target empty.

    Raises:
        FileAccessError: The block or the rename raised an `OSError`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    unique_id = uuid.uuid4().hex[:12]
    partial_path = path.with_name(f"{_get_partial_prefix(path)}{unique_id}{_PARTIAL_SUFFIX}")
    try:
        yield partial_path
        if sync:
            _flush_to_disk(partial_path, os.O_RDWR)
        partial_path.replace(path)
        if sync and os.name == "posix":  # Windows cannot open a directory
            _flush_to_disk(path.parent, os.O_RDONLY)
    except OSError as error:
        raise FileAccessError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        partial_path.unlink(missing_ok=True)


def write_atomic(path: Path, content: bytes | str, sync: bool = True) -> None:
    """Write `content` through `replace_atomically`. Text is encoded as UTF-8."""
    if isinstance(content, str):
        content = content.encode(errors="surrogateescape")  # file names may not be valid UTF-8
    with replace_atomically(path, sync) as partial_path:
        partial_path.write_bytes(content)


def remove_partial_files(directory: Path, target: Path | None = None) -> None:
    """Delete the partial files that a killed process left in `directory`.

    Args:
        directory: The directory to clean. Subdirectories are not searched.
        target: Delete only the partial files of this target; None deletes all.
    """
    prefix = _get_partial_prefix(target) if target else _PARTIAL_PREFIX
    for partial_path in directory.glob(f"{prefix}*{_PARTIAL_SUFFIX}"):
        partial_path.unlink(missing_ok=True)


def _get_partial_prefix(target: Path) -> str:
    # A checksum, because the name itself may be too long to extend.
    return f"{_PARTIAL_PREFIX}{zlib.crc32(os.fsencode(target.name)):08x}-"


def _flush_to_disk(path: Path, open_flags: int) -> None:
    descriptor = os.open(path, open_flags)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network shares have no fsync
            raise
    finally:
        os.close(descriptor)
