"""The cohort-centred score, less what two faces share by their photos' condition or by a crowd."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np

from kinbase.matching.crowding import CrowdingModel
from kinbase.matching.nuisance import NuisanceProjection
from kinbase.matching.scorers.cohort_centered import CohortCenteredScorer
from kinbase.matching.vectors import unit


@dataclass(frozen=True)
class Compensation:
    """What is discounted from the similarity of two faces.

    Attributes:
        nuisance: The projection that is applied to each embedding.
        condition_weight: The share of the product of two photos' estimated conditions that is
            subtracted. It stands for the part of a real condition that the projection misses.
        crowding: The crowds among the projected embeddings, if any were fitted.
    """

    nuisance: NuisanceProjection
    condition_weight: float = 0
    crowding: CrowdingModel | None = None

    def project(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the unit embeddings without their nuisance, of shape (N, D)."""
        return self.nuisance.project(unit(embeddings))

    def compute_crowd_vectors(self, embeddings: np.ndarray) -> np.ndarray:
        """Return each face's crowd vector, which has no columns without a crowding model."""
        if self.crowding is None:
            return embeddings[:, :0]
        return self.crowding.compute_crowd_vectors(self.project(embeddings))

    def compute_bias_vectors(self, embeddings: np.ndarray) -> np.ndarray:
        """Return rows whose dot product is subtracted from the score of two faces."""
        conditions = self.condition_weight**0.5 * self.nuisance.estimate_conditions(embeddings)
        return np.hstack([conditions, self.compute_crowd_vectors(embeddings)])


class CompensatedScorer(CohortCenteredScorer):
    """The scorer behind verdicts and likelihood ratios.

    Args:
        centroids: The cohort centroids after the nuisance projection, of shape (K, D).
        member_sizes: The embedding size of each ensemble member. It is empty for a single model.
        compensation: What is discounted.
    """

    def __init__(
        self, centroids: np.ndarray, member_sizes: Sequence[int], compensation: Compensation
    ) -> None:
        super().__init__(centroids, member_sizes)
        self._compensation = compensation
        self._bias_size = compensation.compute_bias_vectors(centroids[:1]).shape[1]

    @override
    def compute_local_means(self, embeddings: np.ndarray) -> np.ndarray:
        return super().compute_local_means(self._compensation.project(embeddings))

    @override
    def features(self, embeddings: np.ndarray) -> np.ndarray:
        """Return each face's bias vector, then its cohort-centred features."""
        centered_features = super().features(self._compensation.project(embeddings))
        return np.hstack([self._compensation.compute_bias_vectors(embeddings), centered_features])

    @override
    def pairs(self, left: np.ndarray, right: np.ndarray, relation: str) -> np.ndarray:
        return super().pairs(self._negate_bias(left), right, relation)

    @override
    def search(self, probes: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        return super().search(self._negate_bias(probes), gallery)

    def _negate_bias(self, features: np.ndarray) -> np.ndarray:
        return np.hstack([-features[:, : self._bias_size], features[:, self._bias_size :]])
