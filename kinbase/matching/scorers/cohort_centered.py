"""Cosine similarity after centring each face on the cohort centroids nearest to it."""

from collections.abc import Iterator, Sequence
from typing import override

import numpy as np

from kinbase.matching.scorers.cosine import PenalizedScorer
from kinbase.matching.vectors import split_by_ensemble_member, unit

# The inverse temperature of the softmax over a face's standardised similarities to the centroids.
# At 1, the majority dominates the local means of small groups. At 2, a local mean starts to follow
# the individual face.
_INVERSE_TEMPERATURE = 1.5
# Centring two faces on the midpoint of their local means lowers their dot product by this fraction
# of the squared distance between those means.
_MEAN_DISTANCE_WEIGHT = 0.25


class CohortCenteredScorer(PenalizedScorer):
    """The cosine of two faces' residuals, minus a penalty on the distance of their local means.

    A face's local mean is a softmax-weighted mean of the cohort centroids, and stands for its broad
    appearance. Sharing that appearance therefore adds nothing to a score, however rare it is.

    Args:
        centroids: Array of shape (K, D). In an ensemble, a centroid is 0 in the columns of the
            members that it does not apply to.
        member_sizes: The embedding size of each ensemble member. It is empty for a single model.
    """

    def __init__(self, centroids: np.ndarray, member_sizes: Sequence[int] = ()) -> None:
        self._member_sizes = member_sizes
        # A member's part of an ensemble's unit embedding has a norm of 1 / sqrt(member_count).
        member_count = max(1, len(member_sizes))
        parts = split_by_ensemble_member(centroids * member_count**0.5, member_sizes)
        self._member_centroids = [part[part.any(1)] for part in parts]

    def compute_local_means(self, embeddings: np.ndarray) -> np.ndarray:
        """Return each face's local mean, with the shape of `embeddings`."""
        return np.hstack([local_means for _, local_means in self._iterate_members(embeddings)])

    def compute_residuals(self, embeddings: np.ndarray) -> np.ndarray:
        """Return what remains of each face after centring, with the shape of `embeddings`."""
        residuals = [_subtract_local_means(*arrays) for arrays in self._iterate_members(embeddings)]
        return np.asarray(np.hstack(residuals) / len(residuals) ** 0.5)

    @override
    def features(self, embeddings: np.ndarray) -> np.ndarray:
        """Return each ensemble member's unit residual and scaled local mean, then the penalty."""
        columns = []
        penalties = []
        for unit_embeddings, local_means in self._iterate_members(embeddings):
            columns.append(_subtract_local_means(unit_embeddings, local_means))
            columns.append((2 * _MEAN_DISTANCE_WEIGHT) ** 0.5 * local_means)
            penalties.append(_MEAN_DISTANCE_WEIGHT * np.square(local_means).sum(1, keepdims=True))
        return np.hstack([np.hstack(columns) / len(penalties) ** 0.5, np.mean(penalties, 0)])

    def _iterate_members(self, embeddings: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the unit embeddings and the local means of each ensemble member."""
        parts = split_by_ensemble_member(embeddings.astype(np.float32), self._member_sizes)
        for part, centroids in zip(parts, self._member_centroids, strict=True):
            unit_embeddings = unit(part)
            yield unit_embeddings, _average_nearby_centroids(unit_embeddings, centroids)


def _subtract_local_means(unit_embeddings: np.ndarray, local_means: np.ndarray) -> np.ndarray:
    # When few centroids are near a face, the others shrink its local mean, which is then shorter
    # than the face's projection onto it. So the average of the two is subtracted.
    mean_directions = unit(local_means)
    projection_lengths = np.einsum("nd,nd->n", unit_embeddings, mean_directions)[:, None]
    return unit(unit_embeddings - (local_means + mean_directions * projection_lengths) / 2)


def _average_nearby_centroids(unit_embeddings: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    similarities = unit_embeddings @ centroids.T
    similarities -= similarities.max(1, keepdims=True)
    scales = _INVERSE_TEMPERATURE / similarities.std(1, keepdims=True).clip(1e-9)
    weights = np.exp(similarities * scales)
    return np.asarray(weights @ centroids / weights.sum(1, keepdims=True))
