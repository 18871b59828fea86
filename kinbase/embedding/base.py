"""The contract between the producers and the consumers of embeddings."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain, compress, count
from pathlib import Path
from typing import Final

import numpy as np

from kinbase.alignment.settings import Settings
from kinbase.data.face_table import FaceTable
from kinbase.data.images.collection import ImageCollection
from kinbase.embedding.collapse import check_no_collapse, get_family_groups
from kinbase.embedding.pipeline import CropCallback
from kinbase.embedding.results import CollectionFaces, ImageEmbeddings
from kinbase.errors import format_truncated_list
from kinbase.models.loading import LoadedModel
from kinbase.progress import logger

_MAX_COLLAPSE_SAMPLE_SIZE = 10_000  # paths that are parsed to find unrelated faces


class EmbeddingSource(ABC):
    """Gives named arrays for images: from a network, or precomputed. No caller asks which."""

    def __init__(self, model: LoadedModel, settings: Settings) -> None:
        self.model: Final = model
        self.settings: Final = settings
        self._prefetched: dict[tuple[Path, tuple[str, ...]], ImageEmbeddings] = {}

    def embed(
        self, collection: ImageCollection, groups: Sequence[str | None] = ()
    ) -> ImageEmbeddings:
        """Embed each image's main face.

        Args:
            collection: The images.
            groups: A label or None for each image. Images with different labels show different
                people, which is used to detect collapsed embeddings.
        """
        names = collection.names
        embeddings, face_counts = self._embed_main_faces(collection)
        no_face_mask = (face_counts == 0) | [name in collection.no_face_names for name in names]
        face_groups = [
            None if has_no_face else group
            for has_no_face, group in zip(no_face_mask, groups, strict=False)
        ]
        check_no_collapse(embeddings, face_groups, self.model)
        if no_face_mask.any():
            no_face_names = [*compress(names, no_face_mask)]
            logger.warning("No face was found in %s.", format_truncated_list(no_face_names))
        ignored_face_count = int((face_counts - 1).clip(0).sum())
        return ImageEmbeddings(names, embeddings, no_face_mask, ignored_face_count)

    def embed_paths(self, root: Path, paths: list[str]) -> ImageEmbeddings:
        """Embed the main faces of distinct images, whose `paths` are relative to `root`."""
        if result := self._prefetched.pop((root, tuple(paths)), None):
            return result
        groups: list[str | None] = [None] * len(paths)
        sample = slice(None, None, 1 + len(paths) // _MAX_COLLAPSE_SAMPLE_SIZE)
        groups[sample] = get_family_groups(FaceTable(paths[sample]))
        return self.embed(ImageCollection.from_directory(root, paths), groups)

    def prefetch_paths(self, root: Path, paths: list[str]) -> ImageEmbeddings:
        """Like `embed_paths`, whose next call with these arguments then returns the same result."""
        result = self.embed_paths(root, paths)
        self._prefetched = {(root, tuple(paths)): result}
        return result

    def embed_entries(
        self, root: Path, entries: dict[str, list[str]]
    ) -> tuple[ImageEmbeddings, dict[str, list[int]]]:
        """Embed the images that a list's entries resolve to.

        Args:
            root: The directory that the image paths are relative to.
            entries: The image paths of each entry.

        Returns:
            The embeddings of the distinct images in sorted order, and each entry's row indices.
        """
        distinct_paths = dict.fromkeys(chain.from_iterable(entries.values()))  # nearly sorted
        result = self.embed_paths(root, sorted(distinct_paths))
        row_by_path = dict(zip(result.paths, count()))
        rows_by_entry = {
            entry: [row_by_path[path] for path in paths] for entry, paths in entries.items()
        }
        return result, rows_by_entry

    @abstractmethod
    def _embed_main_faces(self, collection: ImageCollection) -> tuple[np.ndarray, np.ndarray]:
        """Return the embeddings, of shape (N, D), and the number of faces in each image."""

    @abstractmethod
    def embed_all_faces(
        self,
        collection: ImageCollection,
        thorough: bool = True,
        on_crop: CropCallback | None = None,
    ) -> CollectionFaces:
        """Embed every face of each image. Unreadable images are reported and skipped.

        Args:
            collection: The images.
            thorough: Also run the slow search for tiny faces in the images that show no other.
            on_crop: Receives each face that is detected by this call, rather than cached.

        Raises:
            NoFaceError: No image has a face. If none is readable, the first read error is raised.
        """

    @abstractmethod
    def compute_content_hashes(self, root: Path, paths: Sequence[str]) -> Sequence[str | bytes]:
        """Return, for each image below `root`, a value that only its exact copies share."""

    @abstractmethod
    def compute_perceptual_hashes(self, root: Path, paths: Sequence[str]) -> np.ndarray:
        """Return the hashes that recognize training images, as uint8 of shape (N, 32)."""

    def compute_hash_variants(self, root: Path, paths: Sequence[str]) -> np.ndarray:
        """Return those hashes for V alignments of each image, as uint8 of shape (N, V, 32)."""
        return self.compute_perceptual_hashes(root, paths)[:, None]

    @abstractmethod
    def load_network(self) -> None:
        """Load the network now, instead of on first use."""

    @abstractmethod
    def copy_cache_from(
        self,
        other: "EmbeddingSource",
        transform: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        """Fill the cache from a source whose embeddings determine this one's.

        Args:
            other: The source whose cached embeddings are read.
            transform: Maps `other`'s embeddings, of shape (N, D), to this source's.
        """

    @abstractmethod
    def describe_compute(self, training: bool = False) -> dict[str, str]:
        """Return the engine, device and precision for a model's provenance; empty if none runs."""
