"""Metrics under many weightings of the same rows, for the bootstrap.

The rows of one cluster share a weight, so each weighting is a short array of integers. Everything
that does not depend on it, such as sorting, is done once. Integers keep the sums exact, and NumPy
accumulates them seven times as fast as floats.
"""

import numpy as np

from kinbase.metrics.roc import RATE_TOLERANCE


class BinnedSums:
    """The weighted sum of `values` in each bin of rows.

    Args:
        row_clusters: Each row's index in the cluster weights. Shape (N,).
        bin_indices: Each row's bin. Shape (N,).
        bin_count: The number of bins, some of which may be empty.
        values: Array of shape (N,). If None, the weights themselves are summed.
    """

    def __init__(
        self,
        row_clusters: np.ndarray,
        bin_indices: np.ndarray,
        bin_count: int,
        values: np.ndarray | None = None,
    ) -> None:
        cluster_count = int(row_clusters.max(initial=0)) + 1
        keys, key_indices = np.unique(
            bin_indices * cluster_count + row_clusters, return_inverse=True
        )
        self._clusters = keys % cluster_count
        self._cluster_sums = np.bincount(key_indices, values)
        self._bin_bounds = np.searchsorted(keys, np.arange(bin_count + 1) * cluster_count)

    def compute_sums(self, cluster_weights: np.ndarray) -> np.ndarray:
        """Return the sums, of shape (bin_count,)."""
        terms = self._cluster_sums * cluster_weights.take(self._clusters)
        return np.diff(_accumulate(terms)[self._bin_bounds])


class RankedRows:
    """The positives and the negatives, each sorted by group and then by descending score.

    Args:
        scores: Array of shape (N,), higher for the positive class.
        labels: Array of shape (N,), 1 for positives and 0 for negatives.
        row_clusters: Each row's index in the cluster weights. Shape (N,).
        group_indices: Each row's group, of shape (N,); 0 to put all rows in one group.
        group_count: The number of groups, some of which may be empty.

    Attributes:
        negative_clusters: The cluster of each sorted negative.
        positive_clusters: The cluster of each sorted positive.
        negative_bounds: The index of each group's first negative, followed by their number.
        positive_bounds: The same for the positives.
        tie_starts: For each positive, the number of negatives that rank strictly before it.
        tie_stops: The same, including the negatives that tie with it.
    """

    def __init__(
        self,
        scores: np.ndarray,
        labels: np.ndarray,
        row_clusters: np.ndarray,
        group_indices: np.ndarray | int = 0,
        group_count: int = 1,
    ) -> None:
        score_ranks = np.unique(-scores.astype(np.float64), return_inverse=True)[1]
        keys = group_indices * len(scores) + score_ranks
        order = keys.argsort()
        negative_rows = order[labels[order] == 0]
        positive_rows = order[labels[order] != 0]
        group_keys = np.arange(group_count + 1) * len(scores)
        self.negative_clusters = row_clusters[negative_rows]
        self.positive_clusters = row_clusters[positive_rows]
        self.negative_bounds = np.searchsorted(keys[negative_rows], group_keys)
        self.positive_bounds = np.searchsorted(keys[positive_rows], group_keys)
        self.tie_starts = np.searchsorted(keys[negative_rows], keys[positive_rows], "left")
        self.tie_stops = np.searchsorted(keys[negative_rows], keys[positive_rows], "right")


class WeightedRoc:
    """The ROC curve of each group of `rows`, given the `cluster_weights`.

    A rate is NaN if its class has no weight. Only `compute_aucs` supports several groups.
    """

    def __init__(self, rows: RankedRows, cluster_weights: np.ndarray) -> None:
        self._rows = rows
        self._positive_weights = cluster_weights.take(rows.positive_clusters)
        self._positive_sums = _accumulate(self._positive_weights)
        self._negative_sums = _accumulate(cluster_weights.take(rows.negative_clusters))
        # At the threshold that just accepts each positive.
        self._false_positives = self._negative_sums.take(rows.tie_stops)

    def compute_aucs(self) -> np.ndarray:
        """Return each group's AUC, as a Mann-Whitney statistic in which a tie counts half."""
        rows = self._rows
        terms = self._negative_sums.take(rows.tie_starts)
        terms += self._false_positives
        terms *= self._positive_weights
        preceding_pairs = np.diff(_accumulate(terms)[rows.positive_bounds]) / 2
        positive_totals = np.diff(self._positive_sums[rows.positive_bounds])
        negative_sums = self._negative_sums[rows.negative_bounds]
        concordant_pairs = positive_totals * negative_sums[1:] - preceding_pairs
        pair_counts = positive_totals * np.diff(negative_sums)
        return np.asarray(concordant_pairs / np.where(pair_counts > 0, pair_counts, np.nan))

    def compute_best_accuracy(self, class_scales: np.ndarray) -> float:
        """Return the highest accuracy, given a factor for the weights of each label."""
        negative_scale, positive_scale = class_scales
        gains = positive_scale * self._positive_sums[1:]
        gains -= negative_scale * self._false_positives
        negative_total = negative_scale * self._negative_sums[-1]
        positive_total = positive_scale * self._positive_sums[-1]
        return float((negative_total + gains.max(initial=0)) / (negative_total + positive_total))

    def compute_tprs(self, max_fprs: tuple[float, ...]) -> np.ndarray:
        """Return the highest true positive rate at each of `max_fprs`."""
        negative_total = self._negative_sums[-1]
        if not negative_total:
            return np.full(len(max_fprs), np.nan)
        # `_false_positives` has a point for each positive, and `_positive_sums` also the origin.
        limits = np.floor((np.array(max_fprs) + RATE_TOLERANCE) * negative_total).astype(int)
        accepted_counts = np.searchsorted(self._false_positives, limits, "right")
        return np.asarray(self._positive_sums[accepted_counts] / self._positive_sums[-1])


def _accumulate(values: np.ndarray) -> np.ndarray:
    """Return the cumulative sums of `values`, starting with 0."""
    sums = np.empty(len(values) + 1, values.dtype)
    sums[0] = 0
    values.cumsum(out=sums[1:])
    return sums
