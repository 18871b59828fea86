"""Detect collapsed embeddings, the usual symptom of scaling a network's input twice."""

from collections.abc import Sequence

import numpy as np

from kinbase.data.face_table import FaceTable
from kinbase.errors import InputScalingError, format_option
from kinbase.matching.scorers.cosine import CosineScorer
from kinbase.models.loading import LoadedModel

_SAMPLE_SIZE = 64
_MIN_PAIR_COUNT = 100
# Limits on the median cosine of unrelated faces. A face recognition network makes them nearly
# orthogonal, whereas the features of other networks have a large component in common.
_MAX_FACE_NETWORK_COSINE = 0.9
_MAX_GENERAL_NETWORK_COSINE = 0.999


class CollapsedEmbeddingsError(InputScalingError):
    """A model gives nearly the same embedding for unrelated faces."""


def get_family_groups(face_table: FaceTable) -> list[str]:
    """Label each image by its family. An image without one is taken to be unrelated to all."""
    return [face.family or face.path for face in face_table.values()]


def check_no_collapse(
    embeddings: np.ndarray, groups: Sequence[str | None], model: LoadedModel
) -> None:
    """Raise `CollapsedEmbeddingsError` if a sample of faces from different groups is all alike.

    Args:
        embeddings: Array of shape (N, D).
        groups: A label for each row, or None to ignore the row.
        model: The model that gave the embeddings. Precomputed embeddings have their own checks.
    """
    labeled_rows = np.array([row for row, group in enumerate(groups) if group is not None], int)
    sample_rows = np.random.default_rng(0).permutation(labeled_rows)[:_SAMPLE_SIZE]
    labels = np.array([groups[row] for row in sample_rows])
    pairs = np.transpose(np.triu_indices(len(sample_rows), 1))
    unrelated_pairs = pairs[labels[pairs[:, 0]] != labels[pairs[:, 1]]]
    if len(unrelated_pairs) < _MIN_PAIR_COUNT or model.precomputed:
        return

    sample = embeddings[sample_rows]
    median_cosine = np.median(CosineScorer().rows(sample, unrelated_pairs))
    may_be_general_network = model.metadata or model.source.traced or (sample >= 0).all()
    max_cosine = _MAX_GENERAL_NETWORK_COSINE if may_be_general_network else _MAX_FACE_NETWORK_COSINE
    if median_cosine > max_cosine or not sample.any():
        raise CollapsedEmbeddingsError(
            f"The embeddings of {model.name} have collapsed (median cosine {median_cosine:.2f} "
            "between unrelated faces), as when input is scaled twice: check "
            f"{format_option('input_scaling')}."
        )
