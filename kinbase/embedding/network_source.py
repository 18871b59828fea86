"""The embedding source that runs a network on images."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import override

import numpy as np

from kinbase.alignment.cropper import Cropper, InputImage
from kinbase.alignment.settings import Settings
from kinbase.data.images.collection import ImageCollection
from kinbase.distributed import all_gather_objects, get_rank_slice
from kinbase.embedding.base import EmbeddingSource
from kinbase.embedding.cache import AllFacesEntry, MainFaceEntry
from kinbase.embedding.collection_cache import load_or_embed_collection
from kinbase.embedding.perceptual_hashing import hash_main_face_variants, hash_main_faces
from kinbase.embedding.pipeline import CropCallback, EmbeddingPipeline
from kinbase.embedding.results import CollectionFaces, EmbeddedFace
from kinbase.errors import NoFaceError, NotCalibratedError, format_truncated_list
from kinbase.io.decoding import ImageInput
from kinbase.models.loading import LoadedModel
from kinbase.progress import logger


class NetworkSource(EmbeddingSource):
    """Aligns and embeds images. The network and the detector load on first use, and stay loaded."""

    def __init__(self, model: LoadedModel, settings: Settings) -> None:
        if settings.precision == "int8" and model.int8_ranges is None:
            raise NotCalibratedError(
                f"{model.name} has no 8-bit ranges: run `kinbase calibrate --precision int8`."
            )
        super().__init__(model, settings)
        self._cropper = Cropper(settings)
        self._pipeline = EmbeddingPipeline(model, settings, self._cropper)

    @override
    def _embed_main_faces(self, collection: ImageCollection) -> tuple[np.ndarray, np.ndarray]:
        images = self._cropper.classify_images(collection)
        return load_or_embed_collection(images, self.model, self._cropper, self._embed_images)

    def _embed_images(self, images: Sequence[InputImage]) -> tuple[np.ndarray, np.ndarray]:
        entries_by_hash = _run_sharded(self._pipeline.embed_main_faces, _drop_duplicates(images))
        entries = [entries_by_hash[input_image.content_hash] for input_image in images]
        embeddings = np.concatenate([entry.embedding for entry in entries])
        face_counts = np.array([entry.face_count for entry in entries])
        return embeddings.reshape(len(entries), -1), face_counts

    @override
    def embed_all_faces(
        self,
        collection: ImageCollection,
        thorough: bool = True,
        on_crop: CropCallback | None = None,
    ) -> CollectionFaces:
        read_errors: list[Exception] = []

        def record_first_error(index: int, error: Exception) -> None:
            if not read_errors:  # each traceback keeps an image's bytes in memory
                read_errors.append(error)

        hashed_images = self._cropper.hash_images(collection, record_first_error)
        images = _drop_duplicates(self._cropper.classify_images(collection, hashed_images))
        entries = self._pipeline.embed_all_faces(images, thorough, record_first_error, on_crop)

        result = CollectionFaces(faces_by_image=[], no_face_names=[], damaged_names=[])
        for name, image, content_hash in zip(
            collection.names, collection.images, hashed_images.hashes, strict=True
        ):
            if content_hash not in entries:
                result.damaged_names.append(name)
                continue
            faces = _unpack_faces(entries[content_hash], name, image, content_hash)
            if faces and name not in collection.no_face_names:
                result.faces_by_image.append(faces)
            else:
                result.no_face_names.append(name)
        if not result.faces_by_image and not result.no_face_names:
            raise read_errors[0]
        _report_skipped_images(result)
        return result

    @override
    def compute_content_hashes(self, root: Path, paths: Sequence[str]) -> Sequence[str]:
        # `ImageCollection.from_directory` would also read the manifests, which hashing ignores.
        files: list[ImageInput] = [os.path.join(root, path) for path in paths]
        return self._cropper.hash_images(ImageCollection([*paths], files, root=root)).hashes

    @override
    def compute_perceptual_hashes(self, root: Path, paths: Sequence[str]) -> np.ndarray:
        collection = ImageCollection.from_directory(root, [*paths])
        return hash_main_faces(collection, self._cropper, self.settings.cache)

    @override
    def compute_hash_variants(self, root: Path, paths: Sequence[str]) -> np.ndarray:
        collection = ImageCollection.from_directory(root, [*paths])
        return hash_main_face_variants(collection, self._cropper, self.settings.cache)

    @override
    def load_network(self) -> None:
        self._pipeline.load_network()

    @override
    def copy_cache_from(
        self, other: EmbeddingSource, transform: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> None:
        if isinstance(other, NetworkSource):
            self._pipeline.copy_cache_from(other._pipeline, transform)

    @override
    def describe_compute(self, training: bool = False) -> dict[str, str]:
        return self.settings.compute.resolve_auto_settings(training=training).to_dict()


def _drop_duplicates(images: Iterable[InputImage]) -> list[InputImage]:
    return [*{input_image.content_hash: input_image for input_image in images}.values()]


def _run_sharded(
    embed_shard: Callable[[Sequence[InputImage]], dict[str, MainFaceEntry]],
    images: Sequence[InputImage],
) -> dict[str, MainFaceEntry]:
    """Embed this process's shard of `images`, and gather the results of all processes."""
    local_entries = embed_shard(images[get_rank_slice(len(images))])
    return {
        content_hash: entry
        for shard_entries in all_gather_objects(local_entries)
        for content_hash, entry in shard_entries.items()
    }


def _unpack_faces(
    entry: MainFaceEntry | AllFacesEntry, name: str, image: ImageInput, content_hash: str
) -> list[EmbeddedFace]:
    if isinstance(entry, MainFaceEntry):
        return [EmbeddedFace(name, image, content_hash, 1, entry.embedding)] * entry.face_count
    faces = []
    for face_number, (embedding, box, landmarks, measures) in enumerate(
        zip(*entry, strict=True), 1
    ):
        score, sharpness, visible_fraction, frontalness = measures.tolist()
        faces.append(
            EmbeddedFace(
                image_name=name,
                image=image,
                content_hash=content_hash,
                face_number=face_number,
                embedding=embedding,
                box=box,
                landmarks=landmarks,
                score=score,
                sharpness=sharpness,
                visible_fraction=visible_fraction,
                frontalness=frontalness,
            )
        )
    return faces


def _report_skipped_images(result: CollectionFaces) -> None:
    """Warn about the images that contribute no face, or raise if no image contributes one."""
    if result.damaged_names:
        logger.warning(
            "Skipped damaged or unreadable images: %s.", format_truncated_list(result.damaged_names)
        )
    no_face_text = format_truncated_list(result.no_face_names)
    if not result.faces_by_image:
        raise NoFaceError(f"No face was found in {no_face_text}: pass a clearer photo.")
    if result.no_face_names:
        logger.warning("No face was found in %s: skipped.", no_face_text)
