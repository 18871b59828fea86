"""Calibrate a model on a validation set, and write its model directory."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from kinbase.alignment.cropper import Cropper
from kinbase.alignment.provenance import describe_alignment
from kinbase.alignment.settings import Settings
from kinbase.calibration.calibrator_fitting import NuisanceEstimate, fit_calibrator
from kinbase.calibration.likelihood_ratios import (
    MIN_FAMILIES,
    MIN_PAIRS,
    LikelihoodRatioCalibrator,
)
from kinbase.calibration.same_person import fit_same_person_threshold
from kinbase.calibration.thresholds import ThresholdCriterion, fit_thresholds
from kinbase.data.images.collection import ImageCollection
from kinbase.data.trials.lists import TrialList
from kinbase.data.trials.subsets import compute_verification_subsets
from kinbase.embedding.results import ImageEmbeddings
from kinbase.graph import Graph
from kinbase.leakage.training_faces import TrainingFaces
from kinbase.matching.identity_space import IdentitySpace
from kinbase.matching.labeled_embeddings import LabeledEmbeddings
from kinbase.matching.nuisance import NuisanceProjection
from kinbase.matching.pooling import pool_by_identity
from kinbase.matching.scorers import Scorer
from kinbase.metrics.roc import RocCurve
from kinbase.models.loading import Backbone
from kinbase.models.metadata import ErrorRates, ModelMetadata, TaskCalibration
from kinbase.models.precomputed import PrecomputedEmbeddings
from kinbase.models.storage import ModelArtifacts, write_model_directory
from kinbase.models.stored_objective import StoredObjective
from kinbase.pipelines.nuisance import estimate_nuisance, select_crop_indices
from kinbase.pipelines.validation_set import ValidationSet
from kinbase.progress import logger

_NUISANCE_FACE_COUNT = 32  # for each perturbation


@dataclass(frozen=True, kw_only=True)
class UncalibratedModel:
    """The content of a model directory before calibration.

    Attributes:
        network: The graph, or the embeddings that stand in for one.
        metadata: The metadata, whose thresholds calibration adds to or replaces.
        scorer: The scorer that thresholds are fitted for, with the validation images' feature maps.
        validation_embeddings: The network's embeddings of the validation set's images.
        identity_space: The space in which faces are pooled.
        training_faces: What the network was trained on.
        training_centroids: The cohort centroids of the training faces, if there are any.
        calibrator: An existing calibrator, which is kept if there are no pairs to fit another on.
        objective: The objective that the network was trained with, if it has weights.
    """

    network: Graph | PrecomputedEmbeddings
    metadata: ModelMetadata
    scorer: Scorer
    validation_embeddings: ImageEmbeddings
    identity_space: IdentitySpace
    training_faces: TrainingFaces
    training_centroids: np.ndarray | None
    calibrator: LikelihoodRatioCalibrator | None = None
    objective: StoredObjective | None = None

    def record_alignment(self, root: Path, paths: list[str], settings: Settings) -> Self:
        """Return a copy whose provenance says how the images `paths` below `root` were aligned."""
        if isinstance(self.network, PrecomputedEmbeddings):
            return self
        methods = describe_alignment(root, paths, Cropper(settings))
        provenance = {**self.metadata.provenance, "alignment": methods}
        return replace(self, metadata=self.metadata.model_copy(update={"provenance": provenance}))


def write_calibrated_model(
    output_directory: Path,
    model: UncalibratedModel,
    validation_set: ValidationSet,
    settings: Settings,
    use_validation_cohort: bool = True,
) -> ModelMetadata:
    """Fit thresholds and a calibrator, write the model directory and return its metadata.

    Args:
        output_directory: The model directory to write.
        model: The model to calibrate.
        validation_set: The lists to calibrate on.
        settings: How images are cropped and embedded.
        use_validation_cohort: Whether centroids of the validation faces extend the cohort.
    """
    metadata = calibrate_thresholds(model, validation_set)
    calibrator = model.calibrator
    if "pairs" in validation_set.trial_lists:
        calibrator = _fit_pair_calibrator(model, validation_set, settings, use_validation_cohort)
    artifacts = ModelArtifacts(
        model.scorer, calibrator, model.identity_space, model.training_faces, model.objective
    )
    network = validation_set.record_images(model.network, settings.cache)
    write_model_directory(output_directory, network, metadata, artifacts)
    return metadata


def calibrate_thresholds(model: UncalibratedModel, validation_set: ValidationSet) -> ModelMetadata:
    """Return the model's metadata with thresholds for each list, without and with pooling."""
    all_embeddings = model.validation_embeddings.face_embeddings
    criterion = validation_set.criterion
    calibration = dict(model.metadata.calibration)
    pooled_calibration = dict(model.metadata.pooled_calibration)
    for task, trial_list in validation_set.trial_lists.items():
        # Pooling must see only this list's images, as it does when the list is evaluated.
        image_indices, rows = np.unique(validation_set.image_indices[task], return_inverse=True)
        rows = rows.reshape(len(trial_list), -1)
        embeddings = all_embeddings[image_indices]
        scorer = model.scorer.select_faces(image_indices)
        calibration[task] = _calibrate_task(scorer, embeddings, rows, trial_list, criterion)
        pooled_embeddings, pooled_scorer = pool_by_identity(
            embeddings, model.identity_space, scorer
        )
        pooled_calibration[task] = _calibrate_task(
            pooled_scorer, pooled_embeddings, rows, trial_list, criterion
        )
    return model.metadata.model_copy(
        update={"calibration": calibration, "pooled_calibration": pooled_calibration}
    )


def _calibrate_task(
    scorer: Scorer,
    embeddings: np.ndarray,
    rows: np.ndarray,
    trial_list: TrialList,
    criterion: ThresholdCriterion,
) -> TaskCalibration:
    labels = trial_list.require_labels()
    types = trial_list.types
    scores = scorer.rows(embeddings, rows, types)
    untyped_scores = scorer.rows(embeddings, rows) if scorer.by_relation else scores
    thresholds = fit_thresholds(scores, labels, types, criterion)
    predictions = thresholds.classify(scores, types)

    rates_by_type = {"": _compute_error_rates(thresholds.classify(untyped_scores), labels)}
    for relation in thresholds.by_type:
        has_type = types == relation
        rates_by_type[relation] = _compute_error_rates(predictions[has_type], labels[has_type])
    overall_rates = _compute_error_rates(predictions, labels)
    return TaskCalibration(
        row_count=overall_rates.row_count,
        fpr=overall_rates.fpr,
        tpr=overall_rates.tpr,
        thresholds=thresholds,
        criterion=criterion,
        list_hash=trial_list.compute_fingerprint(),
        families=sorted(trial_list.faces.get_families()),
        auc=RocCurve(scores, labels).compute_auc(),
        accuracy=float((predictions == labels).mean()),
        rates_by_type=rates_by_type,
        same_person_threshold=fit_same_person_threshold(untyped_scores[labels == 1]),
    )


def _compute_error_rates(predictions: np.ndarray, labels: np.ndarray) -> ErrorRates:
    return ErrorRates(
        row_count=len(predictions),
        fpr=predictions[labels == 0].mean(),
        tpr=predictions[labels == 1].mean(),
    )


def _fit_pair_calibrator(
    model: UncalibratedModel,
    validation_set: ValidationSet,
    settings: Settings,
    use_validation_cohort: bool,
) -> LikelihoodRatioCalibrator | None:
    trial_list = validation_set.trial_lists["pairs"]
    subsets = compute_verification_subsets(trial_list, validation_set.root)
    is_blood_relative = (trial_list.require_labels() == 1) & subsets.get("without_spouses", True)
    faces = validation_set.label_embeddings(model.validation_embeddings.embeddings)
    calibrator = fit_calibrator(
        faces,
        validation_set.image_indices["pairs"][is_blood_relative],
        None if trial_list.types is None else trial_list.types[is_blood_relative],
        photo_labels=validation_set.face_table.compute_photo_labels(),
        no_face_mask=model.validation_embeddings.no_face_mask,
        criterion=validation_set.criterion,
        estimate_nuisance=partial(_estimate_model_nuisance, model, validation_set, faces, settings),
        training_centroids=model.training_centroids,
        extend_cohort=use_validation_cohort,
        member_sizes=model.metadata.member_sizes,
    )
    if calibrator is None:
        logger.warning(
            "`verify` will state no error rates: that takes %d pairs of relatives of %d families, "
            "in different photos, and %s has fewer.",
            MIN_PAIRS,
            MIN_FAMILIES,
            trial_list.source,
        )
    return calibrator


def _estimate_model_nuisance(
    model: UncalibratedModel,
    validation_set: ValidationSet,
    faces: LabeledEmbeddings,
    settings: Settings,
) -> NuisanceEstimate:
    face_indices = np.flatnonzero(~model.validation_embeddings.no_face_mask)
    if not (isinstance(model.network, Graph) and len(face_indices)):  # no crop can be embedded
        return NuisanceEstimate(NuisanceProjection.from_basis(faces.embeddings[:0]))
    indices = face_indices[select_crop_indices(faces.member_labels[face_indices])]
    image_paths = [validation_set.image_paths[index] for index in indices]
    metadata = model.metadata
    return estimate_nuisance(
        Backbone(model.network, metadata.preprocessing, metadata.int8_ranges),
        ImageCollection.from_directory(validation_set.root, image_paths),
        faces.embeddings[indices],
        faces.member_labels[indices],
        settings=settings,
        member_sizes=metadata.member_sizes,
        max_face_count=_NUISANCE_FACE_COUNT,
    )
