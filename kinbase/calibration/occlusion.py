"""Tell from its embedding whether a face is covered."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from kinbase.matching.nuisance import solve_against_covariance
from kinbase.matching.vectors import unit

# A face is covered if it lies this far towards the occluded crops, by all three measures.
_MIN_SHIFT_FRACTION = 0.25
_MIN_STANDARD_SCORE = 3
_MIN_QUANTILE = 0.995
# By how many standard deviations the mean occluded crop must exceed a threshold.
_MIN_THRESHOLD_CLEARANCE = 1


@dataclass(frozen=True)
class OcclusionDetector:
    """A linear discriminant for each of K kinds of occlusion.

    Attributes:
        weights: Array of shape (D, K), which applies to unit embeddings.
        thresholds: For each kind, the output above which a face is covered.
    """

    weights: np.ndarray
    thresholds: np.ndarray

    @classmethod
    def fit(cls, embeddings: np.ndarray, mean_shifts: np.ndarray) -> Self:
        """Fit the detector. It omits each kind that the network cannot tell from ordinary faces.

        Args:
            embeddings: The unit embeddings of uncovered faces of all qualities, of shape (N, D).
            mean_shifts: Their mean shift under each kind of occlusion, of shape (K, D).
        """
        weights = solve_against_covariance(embeddings, mean_shifts)
        outputs = embeddings @ weights
        output_shifts = np.einsum("kd,dk->k", mean_shifts, weights)
        margins = np.maximum(
            _MIN_SHIFT_FRACTION * output_shifts, _MIN_STANDARD_SCORE * outputs.std(0)
        )
        quantiles = np.quantile(outputs, _MIN_QUANTILE, axis=0, method="higher")
        thresholds = np.maximum(outputs.mean(0) + margins, quantiles)
        clearances = outputs.mean(0) + output_shifts - thresholds
        is_detectable = clearances > _MIN_THRESHOLD_CLEARANCE * outputs.std(0)
        return cls(
            np.ascontiguousarray(weights[:, is_detectable], np.float32),
            thresholds[is_detectable].astype(np.float32),
        )

    def detect(self, embeddings: np.ndarray) -> np.ndarray:
        """Return a mask of the covered faces among `embeddings`, of shape (N, D)."""
        return np.asarray((unit(embeddings) @ self.weights > self.thresholds).any(1))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays under their stored keys."""
        return {"weights": self.weights, "thresholds": self.thresholds}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restore a detector from the result of `to_arrays`."""
        return cls(arrays["weights"], arrays["thresholds"])
