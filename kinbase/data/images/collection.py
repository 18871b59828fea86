"""Normalise the images that a caller passes: files, directories, arrays or PIL images."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from kinbase.data.images.manifest import CropInfo, read_crop_info
from kinbase.errors import ArgumentError, FileAccessError, ImageError
from kinbase.io.decoding import ImageInput, check_pixel_count, convert_to_upright_rgb
from kinbase.io.discovery import require_images
from kinbase.io.paths import PathLike


@runtime_checkable
class PilImage(Protocol):
    """A PIL image, recognised without importing Pillow."""

    def getexif(self) -> Any: ...


_ImageLike = PathLike | np.ndarray | PilImage
ImagesLike = _ImageLike | Sequence[_ImageLike]


@dataclass(frozen=True)
class ImageCollection:
    """Named images, and what the manifests of aligned directories record about them.

    Attributes:
        names: For each image, its path relative to `root`. Without a `root`, its path as the
            caller passed it, or the index of an array.
        images: File paths, or RGB uint8 arrays of shape (H, W, 3).
        no_face_names: The names of the crops in which `align` detected no face.
        aligned_hashes: The content hashes of the crops that `align` wrote.
        root: The directory that `names` are relative to, if there is a single one.
    """

    names: list[str]
    images: list[ImageInput]
    no_face_names: frozenset[str] = frozenset()
    aligned_hashes: frozenset[str] = frozenset()
    root: Path | None = None

    @classmethod
    def from_directory(cls, root: Path, names: list[str]) -> Self:
        """Return the collection of the image files `names`, which are relative to `root`."""
        # Concatenating strings is much faster than constructing a Path for each image.
        prefix = "" if root == Path() else os.path.join(root, "")
        no_face_names, aligned_hashes = read_crop_info(root, names)
        return cls(names, [prefix + name for name in names], no_face_names, aligned_hashes, root)

    @property
    def file_paths(self) -> list[Path]:
        """The paths of the images that are files."""
        return [Path(image) for image in self.images if isinstance(image, str | Path)]


def collect_images(images: ImagesLike) -> ImageCollection:
    """Validate a caller's images, and expand each directory to the images below it.

    Args:
        images: A file, a directory, a PIL image or an RGB uint8 array of shape (H, W, 3); a list
            or tuple of these; or an array of shape (N, H, W, 3).
    """
    if isinstance(images, str | os.PathLike) and Path(images).is_dir():
        return ImageCollection.from_directory(Path(images), require_images(Path(images)))
    names: list[str] = []
    inputs: list[ImageInput] = []
    names_by_directory: dict[Path, list[str]] = defaultdict(list)
    for index, item in enumerate(_to_item_list(images)):
        if isinstance(item, str | os.PathLike):
            directory, relative_names = _expand_path(Path(item))
            names_by_directory[directory] += relative_names
            paths = [directory / name for name in relative_names]
            names += map(str, paths)
            inputs += paths
        else:
            names.append(str(index))
            inputs.append(_to_rgb_array(item))
    if not inputs:
        raise ArgumentError("The list of images is empty.")
    return ImageCollection(names, inputs, *_merge_crop_info(names_by_directory))


def _to_item_list(images: ImagesLike) -> list[object]:
    if isinstance(images, list | tuple) or (isinstance(images, np.ndarray) and images.ndim == 4):
        return list(images)
    return [images]


def _expand_path(path: Path) -> tuple[Path, list[str]]:
    """Return a directory, and the images that `path` stands for relative to it."""
    if not path.exists():
        raise FileAccessError(f"{path} is not a file or directory: check the path.")
    return (path, require_images(path)) if path.is_dir() else (path.parent, [path.name])


def _merge_crop_info(names_by_directory: dict[Path, list[str]]) -> CropInfo:
    """Combine the directories' manifests, with each name prefixed by its directory."""
    no_face_names: set[str] = set()
    aligned_hashes: set[str] = set()
    for directory, names in names_by_directory.items():
        crop_info = read_crop_info(directory, names)
        no_face_names.update(str(directory / name) for name in crop_info.no_face_names)
        aligned_hashes.update(crop_info.aligned_hashes)
    return CropInfo(frozenset(no_face_names), frozenset(aligned_hashes))


def _to_rgb_array(image: object) -> np.ndarray:
    from PIL.Image import Image

    if isinstance(image, Image):
        check_pixel_count(image.width, image.height, "The image")
        try:
            image = convert_to_upright_rgb(image)
        except (OSError, ValueError) as error:
            raise ImageError(f"Cannot read a PIL image: {error}.") from None
    if not isinstance(image, np.ndarray):
        raise ArgumentError(
            f"An image must be a path, a NumPy array or a PIL image; got {type(image).__name__}."
        )
    if image.dtype != np.uint8:
        raise ArgumentError(f"An image array must have dtype uint8; got {image.dtype}.")
    if image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise ArgumentError(f"An image array must be RGB of shape (H, W, 3); got {image.shape}.")
    height, width, _ = image.shape
    check_pixel_count(width, height, "The array")
    return np.ascontiguousarray(image)
