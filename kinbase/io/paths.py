"""Small operations on paths: listing, checking an output directory, and memory mapping."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kinbase.errors import OutputConflictError, format_option

PathLike = str | os.PathLike[str]


def is_visible(name: str) -> bool:
    """Return whether a file name is neither hidden nor macOS archive metadata."""
    return not name.startswith((".", "__MACOSX"))


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the files and subdirectories of `directory` that are not hidden."""
    return [path for path in directory.iterdir() if is_visible(path.name)]


def check_output_directory(directory: Path, force: bool, marker: str | None = None) -> None:
    """Check that writing to `directory` cannot replace files that kinbase did not write.

    Args:
        directory: The output directory, which need not exist.
        force: Accept a directory with any content.
        marker: The name of a file whose presence shows that kinbase wrote the directory.

    Raises:
        OutputConflictError: The directory has visible entries and no `marker`.
    """
    has_marker = marker is not None and (directory / marker).exists()
    if directory.exists() and list_visible_entries(directory) and not (has_marker or force):
        raise OutputConflictError(
            f"{directory} contains other files: choose another directory or pass "
            f"{format_option('force', True)}."
        )


@contextmanager
def memory_map_file(path: Path) -> Iterator[bytes | mmap.mmap]:
    """Yield a file's content as a read-only memory map."""
    if path.stat().st_size == 0:  # an empty file cannot be mapped
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content
