"""Open a model's embedding source, and resolve the directory that its images are read from."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kinbase.alignment.settings import Settings
from kinbase.data.images.embeddings_file import is_embeddings_file
from kinbase.embedding.base import EmbeddingSource
from kinbase.embedding.network_source import NetworkSource
from kinbase.embedding.precomputed_source import PrecomputedSource
from kinbase.errors import ArgumentError, format_option
from kinbase.io.discovery import is_image, walk_files
from kinbase.io.paths import PathLike
from kinbase.models.loading import LoadedModel
from kinbase.progress import logger


def open_embedding_source(model: LoadedModel, settings: Settings) -> EmbeddingSource:
    """Return the source of `model`'s embeddings. No network is loaded yet."""
    if model.precomputed:
        return PrecomputedSource(model, settings, model.precomputed)
    return NetworkSource(model, settings)


def resolve_faces_root(
    faces: PathLike | None, models: Sequence[LoadedModel]
) -> tuple[Path, list[LoadedModel]]:
    """Resolve the root that a list's paths are relative to.

    Args:
        faces: A directory of images, or an embeddings file to use instead of the one that
            precomputed models have. It may be None if all models are precomputed.
        models: The models that will embed the listed images.

    Returns:
        The root, which is a directory or an embeddings file, and the models to use with it.
    """
    root = Path(faces) if faces else None
    precomputed = {model: model.precomputed for model in models if model.precomputed}
    are_all_precomputed = all(model.precomputed for model in models)
    are_all_directories = all(model.metadata for model in models)
    if root and is_embeddings_file(root):
        if not are_all_precomputed or (len(models) > 1 and not are_all_directories):
            raise ArgumentError(
                f"{root} holds embeddings, which can replace the images only for models that were "
                "made from embeddings: pass a directory of images."
            )
        return root, [
            model.replace_precomputed(precomputed[model].replace_file(root)) for model in models
        ]

    if are_all_precomputed and not (root and _contains_images(root)):
        first_model = models[0]
        precomputed[first_model].require_file(first_model.name)
        if root:
            logger.warning(
                "%s holds no images, so the paths in %s stand for them.", root, first_model.name
            )
        return precomputed[first_model].path, [*models]

    if not root:
        raise ArgumentError(
            f"A network needs {format_option('faces')}, the directory that listed paths are "
            "relative to."
        )
    return root, [_require_image_evidence(model, are_all_precomputed) for model in models]


def _contains_images(directory: Path) -> bool:
    return directory.is_dir() and any(map(is_image, walk_files(directory)))


def _require_image_evidence(model: LoadedModel, are_all_precomputed: bool) -> LoadedModel:
    """Make a precomputed model refuse a directory of other images than those that it stands for."""
    if not model.precomputed:
        return model
    # A bare file has no hashes, and a network beside the model needs the directory regardless.
    needs_hashes = are_all_precomputed and model.precomputed.reference
    precomputed = replace(model.precomputed, required_evidence="hash" if needs_hashes else "path")
    return model.replace_precomputed(precomputed)
