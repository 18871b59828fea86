"""Find the image files in a directory tree."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from kinbase.errors import DatasetError, FileAccessError, format_truncated_list
from kinbase.io.decoding import SUPPORTED_FORMATS
from kinbase.progress import logger

# A suffix only marks a file as an image. Its content determines the format.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".heic", ".heif", ".hif", ".avif", ".gif", ".apng"),
    *(".png", ".webp", ".bmp", ".tif", ".tiff"),
)
_UNSUPPORTED_SUFFIXES = (
    *(".jxl", ".jxr", ".jp2", ".j2k", ".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".pcx", ".ico"),
    *(".psd", ".xcf", ".exr", ".hdr", ".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw"),
    *(".orf", ".raf", ".rw2", ".pef", ".srw", ".raw", ".svg"),
)
# In lower case: FIW's rejected faces, and what operating systems and NAS devices create.
_IGNORED_NAMES = {
    *("unrelated_and_nonfaces", "__macosx", "lost+found", "$recycle.bin", "recycler"),
    *("system volume information", "@eadir", "@recycle", "@recently-snapshot", "@__thumb"),
    *("#recycle", "#snapshot"),
}


def is_image(name: str) -> bool:
    """Return whether a file name has the suffix of a supported image format."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_unsupported_image(name: str) -> bool:
    """Return whether a file name has the suffix of an image format that cannot be decoded."""
    return name.lower().endswith(_UNSUPPORTED_SUFFIXES)


def walk_files(root: Path) -> Iterator[str]:
    """Yield the relative POSIX path of every file below `root`, in no particular order.

    Symbolic links are followed. Hidden entries and system directories are skipped.

    Raises:
        FileAccessError: `root` is not a directory.
    """
    if not root.is_dir():
        raise FileAccessError(f"{root} is not a directory: check the path.")
    return _walk_directory(str(root), "", frozenset())


def find_broken_links(root: Path, names: Sequence[str]) -> list[str]:
    """Return the `names` from `walk_files` that are dangling links, perhaps to directories."""
    return [name for name in names if not is_image(name) and not (root / name).exists()]


def find_images(root: Path) -> list[str]:
    """Return the sorted relative paths of the images below `root`, and warn of skipped files."""
    names = sorted(walk_files(root))
    if unsupported_names := [name for name in names if is_unsupported_image(name)]:
        suffixes = sorted({Path(name).suffix.lower() for name in unsupported_names})
        logger.warning(
            "Skipped %s in %s: convert %s files to JPEG or PNG.",
            format_truncated_list(unsupported_names),
            root,
            ", ".join(suffixes),
        )
    if broken_links := find_broken_links(root, names):
        logger.warning(
            "Skipped the broken links %s in %s.", format_truncated_list(broken_links), root
        )
    return [name for name in names if is_image(name)]


def require_images(root: Path) -> list[str]:
    """Return `find_images(root)`, or raise `DatasetError` if it is empty."""
    if names := find_images(root):
        return names
    raise DatasetError(f"{root} contains no images ({SUPPORTED_FORMATS}): check the path.")


def _walk_directory(
    directory: str, prefix: str, ancestor_ids: frozenset[tuple[int, int]]
) -> Iterator[str]:
    status = os.stat(directory)
    directory_id = (status.st_dev, status.st_ino)
    if directory_id in ancestor_ids and status.st_ino:  # some file systems report inode 0 for all
        return  # a cycle of symbolic links
    for entry in list(os.scandir(directory)):
        if entry.name[0] == "." or entry.name.lower() in _IGNORED_NAMES:
            continue
        if entry.is_dir():
            child_prefix = f"{prefix}{entry.name}/"
            yield from _walk_directory(entry.path, child_prefix, ancestor_ids | {directory_id})
        else:
            yield prefix + entry.name
