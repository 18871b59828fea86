"""Tell from a crop's pixels whether a face mask covers the nose and the mouth.

A recognition network is trained to ignore masks, so its embeddings reveal only some of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

_CELL_SIZE = 8
_EYES_TO_CHIN = np.s_[48:104, 24:88]
_BETWEEN_BROWS = np.s_[34:52, 48:64]
_ORIENTATION_COUNT = 6
_LEVEL_OFFSET = 16  # keeps the logarithm of a dark pixel's noise small
_L2_PENALTY = 0.03  # for each sample
_MIN_FEATURE_SCALE = 0.01


def compute_mask_features(crop: np.ndarray) -> np.ndarray:
    """Return the edge orientations and the colours of the lower face, in a grid of cells.

    Colours are ratios to the skin between the brows, so that skin tone and tint cancel.
    """
    log_crop = np.log(crop.astype(np.float32) + _LEVEL_OFFSET)
    log_ratios = log_crop[_EYES_TO_CHIN] - np.median(log_crop[_BETWEEN_BROWS], (0, 1))
    red, green, blue = np.moveaxis(log_ratios, 2, 0)
    luma = (red + green + blue) / 3
    colors = _average_cells(np.dstack([luma, 4 * (red - green), 4 * (green - blue)]))

    vertical, horizontal = np.gradient(luma)
    angles = np.arange(_ORIENTATION_COUNT, dtype=np.float32) * np.pi / _ORIENTATION_COUNT
    alignments = np.cos(np.arctan2(vertical, horizontal)[..., None] - angles) ** 2
    edges = _average_cells(np.hypot(vertical, horizontal)[..., None] * alignments**3)
    edges /= np.linalg.norm(edges, axis=2, keepdims=True) + edges.mean() + 1e-4

    bounded_colors = np.tanh(colors)
    return np.dstack([bounded_colors, abs(bounded_colors), edges]).ravel()


def _average_cells(channels: np.ndarray) -> np.ndarray:
    height, width, channel_count = channels.shape
    rows = channels.reshape(height // _CELL_SIZE, _CELL_SIZE, width, channel_count).mean(1)
    return np.asarray(rows.reshape(len(rows), -1, _CELL_SIZE, channel_count).mean(2))


@dataclass(frozen=True)
class MaskDetector:
    """A logistic regression on the results of `compute_mask_features`.

    Attributes:
        weights: Array of shape (F,).
        threshold: The output above which a mask is more probable than none.
    """

    weights: np.ndarray
    threshold: float

    @classmethod
    def fit(cls, unmasked_crops: Sequence[np.ndarray], masked_crops: Sequence[np.ndarray]) -> Self:
        """Fit the detector to aligned RGB crops of both classes."""
        from sklearn.linear_model import LogisticRegression

        crops = [*unmasked_crops, *masked_crops]
        features = np.stack([compute_mask_features(crop) for crop in crops])
        is_masked = np.arange(len(crops)) >= len(unmasked_crops)
        means = features.mean(0)
        scales = features.std(0) + _MIN_FEATURE_SCALE
        regression = LogisticRegression(alpha=_L2_PENALTY * len(crops), max_iter=1000)
        regression.fit((features - means) / scales, is_masked)
        weights = (regression.coef_[0] / scales).astype(np.float32)
        return cls(weights, float(means @ weights - regression.intercept_[0]))

    def detect(self, crop: np.ndarray) -> bool:
        """Return whether the face in an aligned RGB `crop` wears a mask."""
        return bool(compute_mask_features(crop) @ self.weights > self.threshold)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays under their stored keys."""
        return {"weights": self.weights, "threshold": np.array([self.threshold])}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restore a detector from the result of `to_arrays`."""
        return cls(arrays["weights"], arrays["threshold"].item())
