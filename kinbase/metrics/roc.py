"""The ROC curve of scores and binary labels, and the thresholds along it."""

import numpy as np

RATE_TOLERANCE = 1e-12  # absorbs the rounding error of a rate that equals its target
_THRESHOLD_MARGIN = 1e-6  # beyond the highest and the lowest score


class RocCurve:
    """The ROC curve of binary labels.

    Point 0 accepts no row, and point i accepts the rows with the i highest distinct scores.

    Args:
        scores: Array of shape (N,), higher for the positive class.
        labels: Array of shape (N,), 1 for positives and 0 for negatives.

    Attributes:
        thresholds: The threshold of each point. It lies midway between two scores, so that
            rounding noise in a score does not change its decision.
    """

    def __init__(self, scores: np.ndarray, labels: np.ndarray) -> None:
        negated_scores, score_ranks = np.unique(-scores.astype(np.float64), return_inverse=True)
        is_positive = labels.astype(bool)
        self._false_positives = np.r_[0, np.bincount(score_ranks, ~is_positive).cumsum()]
        self._true_positives = np.r_[0, np.bincount(score_ranks, is_positive).cumsum()]
        descending_scores = -negated_scores
        edges = np.r_[
            descending_scores[0] + _THRESHOLD_MARGIN,
            descending_scores,
            descending_scores[-1] - _THRESHOLD_MARGIN,
        ]
        self.thresholds = (edges[:-1] + edges[1:]) / 2

    def compute_rates(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the false positive rate and the true positive rate at each point."""
        fpr = self._false_positives / self._false_positives[-1]
        tpr = self._true_positives / self._true_positives[-1]
        return fpr, tpr

    def compute_auc(self) -> float:
        """Return the area under the curve, by the trapezoidal rule."""
        fpr, tpr = self.compute_rates()
        return float((np.diff(fpr) * (tpr[1:] + tpr[:-1])).sum() / 2)

    def find_threshold_at_fpr(self, fpr: float) -> float:
        """Return the lowest threshold whose false positive rate is at most `fpr`."""
        rates = self._false_positives / self._false_positives[-1]
        return float(self.thresholds[np.searchsorted(rates, fpr + RATE_TOLERANCE, "right") - 1])

    def find_threshold_at_tpr(self, tpr: float) -> float:
        """Return the highest threshold whose true positive rate is at least `tpr`."""
        rates = self._true_positives / self._true_positives[-1]
        return float(self.thresholds[np.searchsorted(rates, tpr - RATE_TOLERANCE)])

    def find_most_accurate_threshold(self) -> float:
        """Return the highest threshold that maximises the accuracy."""
        return float(self.thresholds[np.argmax(self._true_positives - self._false_positives)])
