"""Cohort score normalisation, which lowers the scores of faces that resemble many people."""

from collections.abc import Mapping, Sequence
from typing import override

import numpy as np

from kinbase.errors import ArgumentError
from kinbase.matching.scorers import Scorer
from kinbase.matching.scorers.cosine import PenalizedScorer
from kinbase.matching.vectors import unit

_NEAREST_CENTROID_FRACTION = 1 / 15
_FACES_PER_CHUNK = 4096


class CohortNormalizedScorer(PenalizedScorer):
    """Cosine similarity, minus each face's mean similarity to its nearest cohort centroids.

    Args:
        cohorts: For each cohort, its (K, D) centroids multiplied by the weight of its penalty.
            An ensemble has a cohort for each member.
    """

    name = "corrected"

    def __init__(self, cohorts: Sequence[np.ndarray]) -> None:
        self.cohorts = cohorts

    @classmethod
    @override
    def fit(cls, embeddings: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> Scorer:
        raise ArgumentError(
            "The scorer corrected cannot be fitted on a list: run `kinbase finetune --recipe "
            "best` or `kinbase finetune --recipe fast`."
        )

    @override
    def arrays(self) -> dict[str, np.ndarray]:
        return {f"centres/{index}": centroids for index, centroids in enumerate(self.cohorts)}

    @classmethod
    @override
    def load(cls, arrays: Mapping[str, np.ndarray]) -> Scorer:
        return cls([arrays[key] for key in sorted(arrays)])

    @override
    def features(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the L2-normalised embeddings, with each face's penalty as an extra column."""
        features = np.zeros((len(embeddings), embeddings.shape[1] + 1), np.float32)
        for start in range(0, len(embeddings), _FACES_PER_CHUNK):
            chunk = slice(start, start + _FACES_PER_CHUNK)
            unit_embeddings = unit(embeddings[chunk])
            features[chunk, :-1] = unit_embeddings
            for centroids in self.cohorts:
                top_count = max(1, round(len(centroids) * _NEAREST_CENTROID_FRACTION))
                similarities = np.partition(unit_embeddings @ centroids.T, -top_count)
                features[chunk, -1] += similarities[:, -top_count:].mean(1)
        return features

    @override
    def triplets(
        self, father: np.ndarray, mother: np.ndarray, child: np.ndarray, relation: str
    ) -> np.ndarray:
        """Score each child against the mean direction of the parents."""
        parents = self.features(father[:, :-1] + mother[:, :-1])
        return self.pairs(parents, child, "")
