"""Repeat a training run: a model directory that is passed as the recipe also names the rest."""

from pathlib import Path

from kinbase.errors import ModelNotFoundError, format_option
from kinbase.io.paths import PathLike
from kinbase.models.loading import LoadedModel, load_model
from kinbase.models.registry import DEFAULT_MODEL, REGISTRY
from kinbase.models.sources import InputScalings, ModelLike
from kinbase.training.recipe_loading import read_trained_metadata


def resolve_seed(seed: int | None, recipe: PathLike) -> int:
    """Return `seed`; if it is None, that of the model directory `recipe`, or else 0."""
    if seed is not None:
        return seed
    metadata = read_trained_metadata(str(recipe))
    return metadata.provenance.get("seed", 0) if metadata else 0


def load_initial_model(
    model: ModelLike | None, recipe: PathLike, input_scaling: InputScalings
) -> LoadedModel:
    """Load `model`; if it is None, the one that the model directory `recipe` started from.

    With any other `recipe`, None stands for the default model.

    Raises:
        ModelNotFoundError: That model is neither in the registry nor in the working directory.
    """
    metadata = read_trained_metadata(str(recipe)) if model is None else None
    if metadata is None:
        return load_model(DEFAULT_MODEL if model is None else model, input_scaling)
    source_name = metadata.provenance["source"]
    source_hash = metadata.provenance["source_sha256"]
    if source_name in REGISTRY or Path(source_name).exists():
        initial_model = load_model(source_name, input_scaling)
        if initial_model.sha256 == source_hash:
            return initial_model
    raise ModelNotFoundError(
        f"{recipe} was trained from {source_name}, whose SHA-256 starts with {source_hash[:12]}: "
        f"pass that as {format_option('model')}."
    )
