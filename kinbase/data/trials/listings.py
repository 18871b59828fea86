"""One interface to list the images in a directory or in an embeddings file."""

import functools
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import override

from kinbase.data.images.embeddings_file import (
    is_embeddings_file,
    read_array_checksums,
    read_embedding_paths,
)
from kinbase.errors import FileAccessError
from kinbase.io.discovery import find_images, is_image
from kinbase.io.paths import is_visible


class Listing(ABC):
    """A read-only tree of images.

    Paths are relative POSIX paths. A directory's path ends in a slash, and the root's is "".
    """

    @abstractmethod
    def find_images(self, path: str) -> list[str]:
        """Return the image at `path`, all images below the directory at `path`, or nothing."""

    @abstractmethod
    def list_children(self, directory: str) -> list[str]:
        """Return the paths of the files and directories directly inside `directory`."""

    def list_subdirectories(self, directory: str) -> list[str]:
        """Return the paths of the directories directly inside `directory`."""
        return [path for path in self.list_children(directory) if path.endswith("/")]

    def find_nested_roots(self, directory: str = "") -> list[str]:
        """Return `directory` and the chain of sole subdirectories that unzipping may have added."""
        subdirectories = self.list_subdirectories(directory)
        if len(subdirectories) != 1 or any(map(is_image, self.list_children(directory))):
            return [directory]
        return [directory, *self.find_nested_roots(subdirectories[0])]


class _DirectoryListing(Listing):
    """The files below a directory. Each subdirectory is scanned at most once."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise FileAccessError(f"{root} is not a directory: check the path.")
        self._root = root
        self._get_entries = functools.cache(self._scan_directory)

    def _scan_directory(self, directory: str) -> dict[str, os.DirEntry[str]]:
        try:
            return {entry.name: entry for entry in os.scandir(self._root / directory)}
        except OSError:
            return {}

    @override
    def find_images(self, path: str) -> list[str]:
        # One scan of a directory is much faster than a `stat` of each file in it.
        directory, slash, name = path.rpartition("/")
        entry = self._get_entries(directory + slash).get(name)
        if entry and entry.is_file():
            return [path]
        full_path = os.path.join(self._root, path)
        if os.path.isfile(full_path):
            return [path]
        if os.path.isdir(full_path):
            return [f"{path}/{image}" for image in find_images(Path(full_path))]
        return []

    @override
    def list_children(self, directory: str) -> list[str]:
        return [
            f"{directory}{name}/" if entry.is_dir() else f"{directory}{name}"
            for name, entry in self._get_entries(directory).items()
            if is_visible(name)
        ]


class _PathListing(Listing):
    """The tree that a sequence of image paths implies."""

    def __init__(self, image_paths: Sequence[str]) -> None:
        self._image_paths = set(image_paths)
        self._children: dict[str, set[str]] = defaultdict(set)
        for path in image_paths:
            while path:
                parent = path[: path.rfind("/", 0, -1) + 1]
                is_parent_indexed = parent in self._children
                self._children[parent].add(path)
                path = "" if is_parent_indexed else parent

    @override
    def find_images(self, path: str) -> list[str]:
        path = path.strip("/")
        if path in self._image_paths:
            return [path]
        children = self.list_children(f"{path}/")
        return [image for child in children for image in self.find_images(child)]

    @override
    def list_children(self, directory: str) -> list[str]:
        return sorted(self._children.get(directory, ()))


def open_listing(root: Path) -> Listing:
    """Return the listing of `root`, which is a directory or an `.npz` embeddings file."""
    if is_embeddings_file(root):
        return _index_embeddings_file(root, read_array_checksums(root))
    return _DirectoryListing(root)


@functools.lru_cache(maxsize=1)
def _index_embeddings_file(path: Path, checksums: tuple[int, ...]) -> Listing:
    """Index the file's paths. `checksums` is in the cache key, so a changed file is read again."""
    return _PathListing(read_embedding_paths(path))
