"""A cohort: k-means centroids that each mix several families and represent broad appearance.

The centroids come from the embeddings alone. No demographic group is inferred or named.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from kinbase.matching.labeled_embeddings import LabeledEmbeddings
from kinbase.matching.scorers.cohort_centered import CohortCenteredScorer
from kinbase.matching.vectors import average_by_label, group_indices_by_label, unit

DEFAULT_MAX_CENTROIDS = 64
_DEFAULT_MEMBERS_PER_CENTROID = 32
_MIN_FAMILIES_PER_CLUSTER = 4  # so that no centroid is one person's or one family's face
_FOLD_COUNT = 16  # of families; scoring a pair holds out the folds of both faces


@dataclass(frozen=True)
class Cohort:
    """The mean embedding of each family within each cluster. Only the centroids are ever stored.

    Attributes:
        family_means: Array of shape (C, D), with a row for each occupied (cluster, family).
        cluster_labels: The cluster of each row.
        family_labels: The family of each row.
    """

    family_means: np.ndarray
    cluster_labels: np.ndarray
    family_labels: np.ndarray

    @classmethod
    def from_embeddings(
        cls,
        labeled_embeddings: LabeledEmbeddings,
        max_centroids: int = DEFAULT_MAX_CENTROIDS,
        members_per_centroid: int = _DEFAULT_MEMBERS_PER_CENTROID,
    ) -> Self:
        """Cluster the members, and reassign those whose cluster has too few families."""
        from sklearn.cluster import KMeans

        member_embeddings = labeled_embeddings.member_embeddings
        member_families = labeled_embeddings.member_families
        distinct_member_count = len(np.unique(member_embeddings, axis=0))
        cluster_count = min(max_centroids, max(1, distinct_member_count // members_per_centroid))
        kmeans = KMeans(cluster_count, n_init=1, random_state=0)
        distances = kmeans.fit_transform(unit(member_embeddings))

        assignments = np.column_stack([distances.argmin(1), member_families])
        family_counts = np.bincount(np.unique(assignments, axis=0)[:, 0], minlength=cluster_count)
        distances[:, family_counts < _MIN_FAMILIES_PER_CLUSTER] = np.inf

        assignments = np.column_stack([distances.argmin(1), member_families])
        cluster_family_pairs, pair_labels = np.unique(assignments, axis=0, return_inverse=True)
        family_means = average_by_label(member_embeddings, pair_labels.ravel())
        return cls(family_means, *cluster_family_pairs.T)

    def compute_centroids(self, excluded_families: np.ndarray | None = None) -> np.ndarray:
        """Return the (K, D) centroids, in which families weigh equally. K may be 0."""
        family_counts = np.bincount(self.cluster_labels)
        is_included = family_counts[self.cluster_labels] >= _MIN_FAMILIES_PER_CLUSTER
        if excluded_families is not None:
            is_included &= ~np.isin(self.family_labels, excluded_families)
        if not is_included.any():
            return self.family_means[:0]
        return average_by_label(self.family_means[is_included], self.cluster_labels[is_included])


class HeldOutScorer:
    """Scores pairs of the faces that a cohort was built from, with their families held out.

    Args:
        labeled_embeddings: The faces that `cohort` was built from.
        cohort: The cohort from which families are held out.
        fixed_centroids: Centroids of other families, which every pair is scored with.
        member_sizes: The embedding size of each ensemble member. It is empty for a single model.
    """

    def __init__(
        self,
        labeled_embeddings: LabeledEmbeddings,
        cohort: Cohort,
        fixed_centroids: np.ndarray,
        member_sizes: Sequence[int],
    ) -> None:
        self._labeled_embeddings = labeled_embeddings
        self._cohort = cohort
        self._fixed_centroids = fixed_centroids
        self._member_sizes = member_sizes
        self._get_scorer = functools.cache(self._build_scorer)

    def score_pairs(self, face_pairs: np.ndarray) -> np.ndarray:
        """Score pairs of face indices, of shape (R, 2)."""
        folds = np.sort(self._labeled_embeddings.family_labels[face_pairs] % _FOLD_COUNT, 1)
        scores = np.empty(len(face_pairs))
        for row_indices in group_indices_by_label(folds[:, 0] * _FOLD_COUNT + folds[:, 1]):
            face_indices, local_pairs = np.unique(face_pairs[row_indices], return_inverse=True)
            scorer = self._get_scorer(*folds[row_indices[0]].tolist())
            embeddings = self._labeled_embeddings.embeddings[face_indices]
            scores[row_indices] = scorer.rows(embeddings, local_pairs.reshape(-1, 2))
        return scores

    def _build_scorer(self, first_fold: int, second_fold: int) -> CohortCenteredScorer:
        families = np.unique(self._labeled_embeddings.family_labels)
        held_out_families = families[np.isin(families % _FOLD_COUNT, (first_fold, second_fold))]
        centroids = self._cohort.compute_centroids(held_out_families)
        return CohortCenteredScorer(
            np.vstack([self._fixed_centroids, centroids]), self._member_sizes
        )
