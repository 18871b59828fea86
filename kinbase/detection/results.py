"""A detector's output for one image, and the geometry of one detected face."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kinbase.detection.geometry import (
    ARCFACE_TEMPLATE,
    estimate_similarity_transform,
    transform_points,
)
from kinbase.io.decoding import ImageSize

# A grid of (x, y) in an aligned crop, from cheek to cheek and from the brows to the chin.
_FACE_GRID = np.mgrid[24:89:8, 36:109:8].reshape(2, -1).T
_HALF_WEIGHT_ROLL_DEGREES = 35


@dataclass(frozen=True)
class DetectedFace:
    """One face, in the pixel coordinates of its image.

    Attributes:
        box: (left, top, right, bottom).
        landmarks: Five (x, y), in the order of `ARCFACE_TEMPLATE`.
        score: The detector's score.
        relative_confidence: `score` divided by the detector's score for a clear, upright face.
        is_retried: Whether the face was found only at another scale or rotation than the first.
        template_fit: From 0 to 1, how well the face matched the template when it was redetected.
            None if it was not redetected.
    """

    box: np.ndarray
    landmarks: np.ndarray
    score: float
    relative_confidence: float
    is_retried: bool = False
    template_fit: float | None = None

    @property
    def width(self) -> float:
        return float(self.box[2] - self.box[0])

    @property
    def frontalness(self) -> float:
        """From 0 to 1: `template_fit`, or without one an estimate from the confidence."""
        if self.template_fit is None:
            return min(1, self.relative_confidence) ** 4
        return self.template_fit

    @property
    def roll_degrees(self) -> float:
        """The absolute in-plane rotation from upright."""
        cosine, sine = estimate_similarity_transform(self.landmarks)[:, 0]
        return abs(float(np.degrees(np.arctan2(sine, cosine))))

    @property
    def upright_score(self) -> float:
        """From 0 to 1, how frontal and upright the face is."""
        return self.frontalness / (1 + (self.roll_degrees / _HALF_WEIGHT_ROLL_DEGREES) ** 4)

    def contains_center(self, other: Self) -> bool:
        """Return whether the center of `other`'s box lies inside this face's box."""
        center = (other.box[:2] + other.box[2:]) / 2
        return bool(((self.box[:2] < center) & (center < self.box[2:])).all())

    def overlaps(self, other: Self) -> bool:
        """Return whether either face's box contains the center of the other's."""
        return self.contains_center(other) or other.contains_center(self)

    def coincides_with(self, other: Self) -> bool:
        """Return whether both faces have nearly the same landmarks."""
        return bool(abs(self.landmarks - other.landmarks).mean() < self.width / 8)

    def get_relative_corners(self, image_size: ImageSize) -> tuple[np.ndarray, np.ndarray]:
        """Return the box's top left and bottom right corners, as fractions of `image_size`."""
        return self.box[:2] / image_size, self.box[2:] / image_size

    def compute_visible_fraction(self, image_size: ImageSize) -> float:
        """Return the fraction of the face that lies inside the image."""
        # Use the landmarks, because detectors barely extend a box past the image's border.
        crop_to_image = estimate_similarity_transform(ARCFACE_TEMPLATE, self.landmarks)
        points = transform_points(_FACE_GRID, crop_to_image)
        return float(((points >= 0) & (points < image_size)).all(1).mean())

    def compute_saliency(self, image_size: ImageSize) -> float:
        """Return a value that grows with the face's score, size and centrality."""
        top_left, bottom_right = self.get_relative_corners(image_size)
        visible_area = (bottom_right.clip(0, 1) - top_left.clip(0, 1)).prod()
        center_offset = (top_left + bottom_right) / 2 - 0.5
        return float(self.score * visible_area**0.5 * np.exp(-4 * (center_offset**2).sum()))

    def undo_rotation(self, quarter_turns: int, rotated_size: ImageSize) -> Self:
        """Map a face in a rotated image back to the original image.

        Args:
            quarter_turns: The counterclockwise rotation that was applied, from 1 to 3.
            rotated_size: The size of the rotated image.
        """
        corners = self.box.reshape(2, 2)
        landmarks = self.landmarks
        rotated_width, rotated_height = rotated_size
        for height in (rotated_height, rotated_width, rotated_height)[:quarter_turns]:
            corners = corners[:, ::-1] * (-1, 1) + (height, 0)
            landmarks = landmarks[:, ::-1] * (-1, 1) + (height - 1, 0)
        return replace(self, box=np.sort(corners, 0).ravel(), landmarks=landmarks, is_retried=True)


def select_main_face(faces: Sequence[DetectedFace], image_size: ImageSize) -> DetectedFace | None:
    """Return the most salient face, or None if there is none."""
    return max(faces, key=lambda face: face.compute_saliency(image_size), default=None)


@dataclass(frozen=True)
class Detections:
    """All faces of one image, in pixels.

    Attributes:
        boxes: Shape (N, 4): left, top, right and bottom.
        landmarks: Shape (N, 5, 2).
        scores: Shape (N,).
        reference_score: The detector's score for a clear, upright face; by default RetinaFace's.
    """

    boxes: np.ndarray
    landmarks: np.ndarray
    scores: np.ndarray
    reference_score: float = 0.99

    def undo_resize(self, padding: int, scale: np.ndarray) -> Self:
        """Map the faces back to an image that was divided by `scale` (x, y) and then padded."""
        boxes = (self.boxes - padding) * np.tile(scale, 2)
        landmarks = (self.landmarks - padding + 0.5) * scale - 0.5
        return replace(self, boxes=boxes, landmarks=landmarks)

    def to_faces(self) -> list[DetectedFace]:
        """Return one `DetectedFace` for each row."""
        rows = zip(self.boxes, self.landmarks, self.scores.tolist(), strict=True)
        return [
            DetectedFace(box, landmarks, score, score / self.reference_score)
            for box, landmarks, score in rows
        ]
