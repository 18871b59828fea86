"""Combine several models into one, whose score is the mean of their scores.

The ensemble's embedding is the concatenation of its members' unit embeddings.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kinbase.constants import CROP_SHAPE
from kinbase.embedding.results import ImageEmbeddings
from kinbase.errors import ArgumentError, UnsupportedModelError
from kinbase.graph.composition import build_ensemble_graph, prepend_preprocessing
from kinbase.graph.preprocessing import RAW_PIXELS
from kinbase.leakage.training_faces import TrainingFaces
from kinbase.matching.identity_space import IdentitySpace
from kinbase.matching.projection import Projection
from kinbase.matching.scorers import Scorer
from kinbase.matching.scorers.cohort_normalized import CohortNormalizedScorer
from kinbase.matching.scorers.cosine import CosineScorer
from kinbase.matching.vectors import compute_norms, unit
from kinbase.models.disclosure import Disclosure
from kinbase.models.loading import LoadedModel
from kinbase.models.metadata import EnsembleMember, ModelMetadata
from kinbase.pipelines.calibration import UncalibratedModel
from kinbase.pipelines.recognizer import Recognizer
from kinbase.pipelines.validation_set import ValidationSet
from kinbase.progress import logger


def build_ensemble(
    recognizers: Sequence[Recognizer], validation_set: ValidationSet
) -> UncalibratedModel:
    """Combine the networks, scorers, cohorts and identity spaces of several models.

    Raises:
        ArgumentError: A network occurs twice.
        UnsupportedModelError: A model is itself an ensemble, or takes crops of another size.
    """
    models = [recognizer.model for recognizer in recognizers]
    for model in models:
        _check_member(model, models)

    member_results = [
        recognizer.source.embed_paths(validation_set.root, validation_set.image_paths)
        for recognizer in recognizers
    ]
    member_embeddings = [unit(result.embeddings) for result in member_results]
    member_sizes = [embeddings.shape[1] for embeddings in member_embeddings]
    ensemble_embeddings = np.hstack(member_embeddings)

    members = [
        EnsembleMember(name=Path(model.name).name, cache_key=model.cache_key, embedding_size=size)
        for model, size in zip(models, member_sizes, strict=True)
    ]
    disclosure = Disclosure.merge([(Path(model.name).name, model.disclosure) for model in models])
    graphs = [
        prepend_preprocessing(model.backbone.graph, model.backbone.preprocessing)
        for model in models
    ]
    return UncalibratedModel(
        network=build_ensemble_graph(graphs),
        metadata=ModelMetadata(preprocessing=RAW_PIXELS, members=members, disclosure=disclosure),
        scorer=_combine_scorers(models, member_sizes),
        validation_embeddings=ImageEmbeddings(
            member_results[0].paths, ensemble_embeddings, member_results[0].no_face_mask
        ),
        identity_space=IdentitySpace.from_negative_pairs(
            validation_set.label_embeddings(ensemble_embeddings),
            _combine_identity_projections(models, member_embeddings),
        ),
        training_faces=_combine_training_faces(models, member_sizes),
        training_centroids=_combine_training_centroids(models, member_sizes),
    )


def _check_member(model: LoadedModel, models: Sequence[LoadedModel]) -> None:
    preprocessing = model.backbone.preprocessing
    if model.members:
        raise UnsupportedModelError(f"{model.name} is an ensemble: pass its members instead.")
    if [other.cache_key for other in models].count(model.cache_key) > 1:
        raise ArgumentError(f"The network of {model.name} is given twice: pass it once.")
    if not preprocessing.is_narrow and (preprocessing.height, preprocessing.width) != CROP_SHAPE:
        raise UnsupportedModelError(
            f"An ensemble member must take 112×112 or 96×112 crops; {model.name} takes "
            f"{preprocessing.width}×{preprocessing.height}."
        )
    if not isinstance(model.scorer, CosineScorer | CohortNormalizedScorer):
        logger.warning(
            "%s contributes its cosine to the ensemble, without its scorer %s.",
            model.name,
            model.scorer.name,
        )


def _combine_scorers(models: Sequence[LoadedModel], member_sizes: Sequence[int]) -> Scorer:
    cohorts = [
        _pad_centroids(centroids, member_index, member_sizes)
        for member_index, model in enumerate(models)
        if isinstance(model.scorer, CohortNormalizedScorer)
        for centroids in model.scorer.cohorts
    ]
    return CohortNormalizedScorer(cohorts) if cohorts else CosineScorer()


def _combine_training_faces(
    models: Sequence[LoadedModel], member_sizes: Sequence[int]
) -> TrainingFaces:
    return TrainingFaces.merge(model.training_faces for model in models).replace_person_codes(
        codes.pad_for_ensemble(member_index, member_sizes)
        for member_index, model in enumerate(models)
        for codes in model.training_faces.person_codes
    )


def _combine_training_centroids(
    models: Sequence[LoadedModel], member_sizes: Sequence[int]
) -> np.ndarray | None:
    centroids = [
        _pad_centroids(model.calibrator.training_centroids, member_index, member_sizes)
        for member_index, model in enumerate(models)
        if model.calibrator
    ]
    return np.vstack(centroids) if centroids else None


def _pad_centroids(
    centroids: np.ndarray, member_index: int, member_sizes: Sequence[int]
) -> np.ndarray:
    """Map one member's centroids into the space of the ensemble's unit embeddings."""
    # A member's part of such an embedding has a norm of 1 / sqrt(member count).
    scaled_centroids = centroids / len(member_sizes) ** 0.5
    column_padding = (sum(member_sizes[:member_index]), sum(member_sizes[member_index + 1 :]))
    return np.pad(scaled_centroids, ((0, 0), column_padding))


def _combine_identity_projections(
    models: Sequence[LoadedModel], member_embeddings: Sequence[np.ndarray]
) -> Projection:
    """Return a block-diagonal projection, in which each member's output has a mean norm of 1."""
    from scipy.linalg import block_diag

    matrices = []
    biases = []
    for model, embeddings in zip(models, member_embeddings, strict=True):
        size = embeddings.shape[1]
        projection = model.identity_space.projection or Projection(np.eye(size), np.zeros(size))
        mean_norm = compute_norms(projection(embeddings)).mean()
        matrices.append(projection.matrix * len(models) ** 0.5 / mean_norm)
        biases.append(projection.bias / mean_norm)
    return Projection(
        block_diag(*matrices).astype(np.float32), np.hstack(biases).astype(np.float32)
    )
