"""The embedding source that looks images up in a file of precomputed embeddings."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import override

import numpy as np

from kinbase.alignment.settings import Settings
from kinbase.data.images.collection import ImageCollection
from kinbase.embedding.base import EmbeddingSource
from kinbase.embedding.perceptual_hashing import stack_hashes
from kinbase.embedding.pipeline import CropCallback
from kinbase.embedding.results import CollectionFaces
from kinbase.errors import UnsupportedModelError, format_option
from kinbase.models.loading import LoadedModel
from kinbase.models.precomputed import PrecomputedEmbeddings
from kinbase.models.sources import resolve_model


class PrecomputedSource(EmbeddingSource):
    """Decodes no image. An operation that needs a network raises `UnsupportedModelError`."""

    def __init__(
        self, model: LoadedModel, settings: Settings, embeddings: PrecomputedEmbeddings
    ) -> None:
        super().__init__(model, settings)
        self._embeddings = embeddings
        if settings.precision == "int8":
            raise self._make_no_network_error(format_option("precision", "int8"))
        embeddings.require_file(model.name)
        # These options are unused here, but an invalid value is an error with any model.
        resolve_model(settings.detector, "detector")
        _ = settings.compute

    @override
    def _embed_main_faces(self, collection: ImageCollection) -> tuple[np.ndarray, np.ndarray]:
        if collection.root is None:
            raise self._make_no_network_error("embedding new photos")
        root = collection.root
        self._embeddings.check_images(root, collection.names, self.settings.cache)
        embeddings, no_face_mask = self._embeddings.get_embeddings(root, collection.names)
        return embeddings, 1 - no_face_mask

    @override
    def embed_all_faces(
        self,
        collection: ImageCollection,
        thorough: bool = True,
        on_crop: CropCallback | None = None,
    ) -> CollectionFaces:
        raise self._make_no_network_error("finding all faces")

    @override
    def compute_content_hashes(self, root: Path, paths: Sequence[str]) -> Sequence[bytes]:
        return self._embeddings.compute_content_hashes(root, paths)

    @override
    def compute_perceptual_hashes(self, root: Path, paths: Sequence[str]) -> np.ndarray:
        """Without pixels, the content hashes stand in, so only exact copies are recognized."""
        return stack_hashes(self.compute_content_hashes(root, paths))

    @override
    def load_network(self) -> None:
        raise self._make_no_network_error("`kinbase.load`")

    @override
    def copy_cache_from(
        self, other: EmbeddingSource, transform: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> None:
        """Do nothing: precomputed embeddings are not cached."""

    @override
    def describe_compute(self, training: bool = False) -> dict[str, str]:
        return {}

    def _make_no_network_error(self, operation: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{self.model.name} has precomputed embeddings and no network, which {operation} needs."
        )
