"""Locks between processes, which a killed process does not leave held."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from kinbase.errors import OutputConflictError, OutputLockedError

if TYPE_CHECKING:
    from filelock import BaseFileLock

_DIRECTORY_LOCK_FILE = ".kinbase-lock"
# filelock's own fallback covers only ENOSYS.
_FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)


def acquire_file_lock(path: Path, timeout: float = -1) -> "BaseFileLock":
    """Return an acquired lock, which the caller releases.

    On a network share without `flock`, the lock is a marker file with the holder's process ID. A
    later process on the same machine removes the marker of a dead one.

    Args:
        path: The lock file.
        timeout: The seconds to wait before `filelock.Timeout` is raised; -1 waits indefinitely.
    """
    from filelock import FileLock, SoftFileLock

    try:
        return FileLock(path, fallback_to_soft=False).acquire(timeout).lock
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
            raise
    path.unlink(missing_ok=True)
    return SoftFileLock(f"{path}.pid").acquire(timeout).lock


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and exclude other writers from it during the block.

    A directory that was created here is removed again if the block leaves it empty.

    Raises:
        OutputConflictError: `directory` is a file.
        OutputLockedError: Another process holds the lock.
    """
    from filelock import Timeout

    if directory.is_file():
        raise OutputConflictError(f"{directory} is a file: pass a directory to write to.")
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = acquire_file_lock(directory / _DIRECTORY_LOCK_FILE, timeout=0)
    except Timeout:
        raise OutputLockedError(
            f"Another run is writing {directory}: wait for it, or choose another directory."
        ) from None
    try:
        yield
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)
        if is_new and not any(directory.iterdir()):
            directory.rmdir()
