"""Sample unrelated people whose broad appearance is as close as that of relatives."""

import numpy as np

from kinbase.matching.labeled_embeddings import LabeledEmbeddings
from kinbase.matching.scorers.cohort_centered import CohortCenteredScorer

_KIN_DISTANCE_QUANTILE = 0.99
_MAX_ATTEMPTS = 100
_PAIRS_PER_CHUNK = 4096


class HardNegativeSampler:
    """Rejection-samples negatives whose local cohort mean is near the anchor's.

    "Near" is the distance within which nearly all pairs of relatives lie. Taking the most similar
    faces instead would select negatives by the very resemblance that is being tested.

    Args:
        labeled_embeddings: The faces of all anchors and candidates.
        cohort_scorer: The scorer that defines the local means.
        kin_pairs: Pairs of related member labels, of shape (P, 2).
    """

    def __init__(
        self,
        labeled_embeddings: LabeledEmbeddings,
        cohort_scorer: CohortCenteredScorer,
        kin_pairs: np.ndarray,
    ) -> None:
        self._member_families = labeled_embeddings.member_families
        self._local_means = cohort_scorer.compute_local_means(labeled_embeddings.member_embeddings)
        kin_distances = self._compute_squared_distances(*kin_pairs.T)
        self._max_distance = np.quantile(kin_distances, _KIN_DISTANCE_QUANTILE)

    def sample(
        self, anchors: np.ndarray, candidates: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return a member of another family for each anchor: a near one, or the nearest tried.

        Args:
            anchors: Member labels of shape (N,).
            candidates: The member labels to sample from. They must span at least two families.
            rng: The source of randomness.
        """
        candidates = np.unique(candidates)
        negatives = self._select_fallbacks(anchors, candidates)
        best_distances = np.full(len(anchors), np.inf)
        pending_indices = np.arange(len(anchors))
        for _ in range(_MAX_ATTEMPTS):
            pending_anchors = anchors[pending_indices]
            proposals = rng.choice(candidates, len(pending_indices))
            distances = self._compute_squared_distances(pending_anchors, proposals)
            is_better = self._member_families[pending_anchors] != self._member_families[proposals]
            is_better &= distances < best_distances[pending_indices]
            negatives[pending_indices[is_better]] = proposals[is_better]
            best_distances[pending_indices[is_better]] = distances[is_better]
            pending_indices = pending_indices[best_distances[pending_indices] > self._max_distance]
            if not len(pending_indices):
                break
        return negatives

    def _select_fallbacks(self, anchors: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Return each anchor's first unrelated candidate, in case every proposal is a relative."""
        candidate_families = self._member_families[candidates]
        first_family = candidate_families[0]
        other_family_candidate = candidates[np.argmax(candidate_families != first_family)]
        is_in_first_family = self._member_families[anchors] == first_family
        return np.where(is_in_first_family, other_family_candidate, candidates[0])

    def _compute_squared_distances(
        self, first_members: np.ndarray, second_members: np.ndarray
    ) -> np.ndarray:
        distances = []
        for start in range(0, len(first_members), _PAIRS_PER_CHUNK):
            chunk = slice(start, start + _PAIRS_PER_CHUNK)
            offsets = (
                self._local_means[first_members[chunk]] - self._local_means[second_members[chunk]]
            )
            distances.append(np.einsum("nd,nd->n", offsets, offsets))
        return np.concatenate(distances)
