"""Calibrate an existing model, or several models as one ensemble."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kinbase.alignment.settings import Settings
from kinbase.calibration.thresholds import check_class_counts
from kinbase.embedding.quantization import measure_int8_ranges
from kinbase.embedding.sources import open_embedding_source
from kinbase.errors import ArgumentError, format_option
from kinbase.matching.identity_space import IdentitySpace
from kinbase.matching.scorers import Scorer
from kinbase.models.loading import LoadedModel, load_model
from kinbase.models.metadata import ModelMetadata
from kinbase.pipelines.calibration import UncalibratedModel, write_calibrated_model
from kinbase.pipelines.ensemble import build_ensemble
from kinbase.pipelines.recognizer import Recognizer
from kinbase.pipelines.validation_set import ValidationSet


def recalibrate_models(
    output_directory: Path,
    models: Sequence[LoadedModel],
    validation_set: ValidationSet,
    settings: Settings,
    scorer_class: type[Scorer] | None = None,
) -> ModelMetadata:
    """Write a model directory with new thresholds, and return its metadata.

    Args:
        output_directory: The model directory to write.
        models: One model, or the members of an ensemble.
        validation_set: The lists to calibrate on.
        settings: How images are cropped and embedded. With int8 precision, the activation ranges
            are measured and stored too.
        scorer_class: A scorer to fit on the first list, in place of the model's.
    """
    is_ensemble = len(models) > 1
    _check_inputs(models, validation_set, settings)
    if settings.precision == "int8":
        int8_ranges = measure_int8_ranges(
            models[0].backbone, validation_set.root, validation_set.image_paths, settings
        )
        models = [models[0].replace_int8_ranges(int8_ranges)]

    recognizers = [Recognizer.from_model(model, settings) for model in models]
    for recognizer in recognizers:
        validation_set.check_no_overlap(recognizer.model.training_faces, recognizer)
    first_source = recognizers[0].source
    if is_ensemble:
        model = build_ensemble(recognizers, validation_set)
    else:
        model = _prepare_single_model(recognizers[0], validation_set)
    if scorer_class:
        model = _replace_scorer(model, scorer_class, validation_set)
    if compute := first_source.describe_compute():
        # A trained model's provenance keeps the compute settings that it was trained with.
        provenance = {**compute, **model.metadata.provenance, "calibrated_with": compute}
        model = replace(
            model, metadata=model.metadata.model_copy(update={"provenance": provenance})
        )
    if "alignment" not in model.metadata.provenance:
        model = model.record_alignment(validation_set.root, validation_set.image_paths, settings)

    metadata = write_calibrated_model(output_directory, model, validation_set, settings)
    if not is_ensemble:  # the network file is new, but its embeddings are the same
        open_embedding_source(load_model(output_directory), settings).copy_cache_from(first_source)
    return metadata


def _check_inputs(
    models: Sequence[LoadedModel], validation_set: ValidationSet, settings: Settings
) -> None:
    is_ensemble = len(models) > 1
    for trial_list in validation_set.trial_lists.values():
        check_class_counts(trial_list.require_labels(), validation_set.criterion, trial_list.source)
    if is_ensemble:
        for model in models:
            model.require_network()
    if is_ensemble and settings.precision == "int8":
        raise ArgumentError(
            f"{format_option('precision', 'int8')} takes one model; got {len(models)}. Build the "
            "ensemble first, then calibrate it with that option."
        )


def _prepare_single_model(
    recognizer: Recognizer, validation_set: ValidationSet
) -> UncalibratedModel:
    model = recognizer.model
    embeddings = recognizer.source.embed_paths(validation_set.root, validation_set.image_paths)
    metadata = model.derive_metadata()
    identity_space = model.identity_space
    if not metadata.pooled_calibration:  # the model has no measured identity space yet
        labeled_embeddings = validation_set.label_embeddings(embeddings.embeddings)
        identity_space = IdentitySpace.from_negative_pairs(labeled_embeddings, None)
    return UncalibratedModel(
        network=model.network,
        metadata=metadata.model_copy(update={"int8_ranges": model.int8_ranges}),
        scorer=recognizer.load_scorer(validation_set.root, validation_set.image_paths),
        validation_embeddings=embeddings,
        identity_space=identity_space,
        training_faces=model.training_faces,
        training_centroids=model.calibrator.training_centroids if model.calibrator else None,
        calibrator=model.calibrator,
        objective=model.objective,
    )


def _replace_scorer(
    model: UncalibratedModel, scorer_class: type[Scorer], validation_set: ValidationSet
) -> UncalibratedModel:
    """Fit a new scorer, and drop the calibration that was fitted for the previous one."""
    task, trial_list = next(iter(validation_set.trial_lists.items()))
    scorer = scorer_class.fit(
        model.validation_embeddings.face_embeddings,
        validation_set.image_indices[task],
        trial_list.require_labels(),
    )
    fitting_list = trial_list if scorer.arrays() else None
    disclosure = model.metadata.get_disclosure().replace_scorer(fitting_list)
    metadata = model.metadata.model_copy(
        update={"calibration": {}, "pooled_calibration": {}, "disclosure": disclosure}
    )
    return replace(model, scorer=scorer, metadata=metadata, calibrator=None)
