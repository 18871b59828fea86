"""The contract that every face detector implements."""

from typing import Protocol

import numpy as np

from kinbase.detection.results import Detections

MIN_SCORE = 0.5
NMS_IOU_THRESHOLD = 0.4  # for non-maximum suppression


class Detector(Protocol):
    """A face detector. Its caller chooses the scales at which it sees an image."""

    def __call__(self, images: np.ndarray, min_score: float = MIN_SCORE, /) -> list[Detections]:
        """Return each image's faces, by descending score.

        Args:
            images: RGB uint8 array of shape (N, H, W, 3).
            min_score: Faces with a lower score are discarded.
        """
