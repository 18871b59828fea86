"""Another scorer's scores of a fixed set of faces, minus an offset for each face."""

from typing import override

import numpy as np

from kinbase.matching.scorers import Scorer


class OffsetScorer(Scorer):
    """Subtracts both faces' offsets from a pair's score. It has no name, and is never stored.

    Args:
        scorer: A linear scorer.
        offsets: One value for each of the N faces whose embeddings `features` takes.
    """

    linear = True

    def __init__(self, scorer: Scorer, offsets: np.ndarray) -> None:
        self._scorer = scorer
        self._offsets = offsets
        self.by_relation = scorer.by_relation  # type: ignore[misc]

    @override
    def features(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the other scorer's features, with each face's offset as an extra column."""
        return np.column_stack([self._scorer.features(embeddings), self._offsets])

    @override
    def pairs(self, left: np.ndarray, right: np.ndarray, relation: str) -> np.ndarray:
        scores = self._scorer.pairs(left[:, :-1], right[:, :-1], relation)
        return np.asarray(scores - left[:, -1] - right[:, -1])

    @override
    def triplets(
        self, father: np.ndarray, mother: np.ndarray, child: np.ndarray, relation: str
    ) -> np.ndarray:
        scores = self._scorer.triplets(father[:, :-1], mother[:, :-1], child[:, :-1], relation)
        return np.asarray(scores - (father[:, -1] + mother[:, -1]) / 2 - child[:, -1])
