"""Cosine similarity, with and without a penalty for each face."""

from typing import override

import numpy as np

from kinbase.matching.scorers import Scorer


class CosineScorer(Scorer):
    """Cosine similarity: the scorer of every model whose directory names no other."""

    name = "cosine"
    linear = True

    @override
    def pairs(self, left: np.ndarray, right: np.ndarray, relation: str) -> np.ndarray:
        return np.asarray(np.einsum("nd,nd->n", left, right))

    @override
    def search(self, probes: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        return probes @ gallery.T


class PenalizedScorer(Scorer):
    """The dot product of two faces' features, minus a penalty for each face.

    A subclass's `features` returns the penalty as the last column.
    """

    linear = True

    @override
    def pairs(self, left: np.ndarray, right: np.ndarray, relation: str) -> np.ndarray:
        dot_products = np.einsum("nd,nd->n", left[:, :-1], right[:, :-1])
        return np.asarray(dot_products - left[:, -1] - right[:, -1])

    @override
    def search(self, probes: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        scores = probes[:, :-1] @ gallery[:, :-1].T
        scores -= probes[:, -1:]
        scores -= gallery[:, -1]
        return np.asarray(scores)
