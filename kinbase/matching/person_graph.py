"""A nearest-neighbour graph of the people in a list, whose strong edges join likely relatives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from kinbase.matching.neighbors import find_neighbors
from kinbase.matching.scorers import Scorer

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

# Among fewer people, a stranger is so often a nearest neighbour that the FPR would rise.
_MIN_PERSON_COUNT = 64
_NEIGHBOR_COUNT = 10
_EDGE_TEMPERATURE = 0.025
# The weight, beside a person's edges, of the hypothesis that the list has no relative of theirs.
_NO_RELATIVE_WEIGHT = 3


@dataclass(frozen=True)
class PersonGraph:
    """M people and their K nearest neighbours.

    Attributes:
        embeddings: Each person's L2-normalised mean embedding, of shape (M, D).
        neighbor_pairs: The person indices of each (person, neighbour), of shape (M * K, 2).
        transitions: A sparse (M, M) matrix whose rows sum to less than 1. A person's row is
            close to zero unless a neighbour is much nearer than the other neighbours.
    """

    embeddings: np.ndarray
    neighbor_pairs: np.ndarray
    transitions: csr_matrix

    @classmethod
    def from_embeddings(cls, embeddings: np.ndarray) -> Self | None:
        """Weight the edges by cross-domain similarity local scaling (CSLS).

        Returns:
            The graph, or None if `embeddings` has too few people.
        """
        from scipy.sparse import csr_matrix

        person_count = len(embeddings)
        if person_count < _MIN_PERSON_COUNT:
            return None
        indices, cosines = find_neighbors(embeddings, _NEIGHBOR_COUNT)
        neighbor_indices = indices[:, 1:]
        mean_cosines = cosines[:, 1:].mean(1)
        margins = cosines[:, 1:] - (mean_cosines[:, None] + mean_cosines[neighbor_indices]) / 2
        source_indices = np.arange(person_count).repeat(_NEIGHBOR_COUNT)
        pairs = np.column_stack([source_indices, neighbor_indices.ravel()])
        edge_weights = np.exp(margins.ravel() / _EDGE_TEMPERATURE)
        adjacency = csr_matrix((edge_weights, pairs.T), shape=(person_count, person_count))
        adjacency = adjacency.maximum(adjacency.T)
        transitions = adjacency.multiply(1 / (adjacency.sum(1) + _NO_RELATIVE_WEIGHT))
        return cls(embeddings, pairs, transitions.tocsr())

    def compute_densities(self, scorer: Scorer) -> np.ndarray:
        """Return each person's mean score against their nearest neighbours."""
        scores = scorer.rows(self.embeddings, self.neighbor_pairs)
        return np.asarray(scores.reshape(-1, _NEIGHBOR_COUNT).mean(1))
