"""Check a detector's output on a face whose landmarks are known.

A weights file records neither its anchors nor its activations. With the wrong ones, a detector
still reports every face, but with landmarks that give a wrong crop.
"""

import numpy as np

from kinbase.detection.detector import Detector
from kinbase.detection.geometry import (
    estimate_similarity_transform,
    get_transform_scale,
    resize_image,
)
from kinbase.detection.reference_face import draw_reference_face

_IMAGE_SIDES = (48, 96, 192, 384)  # an octave apart, so that each uses another anchor
_MIN_DETECTION_COUNT = 2  # of these images
# The landmarks' mean distance, in pixels of an aligned crop. Published detectors stay below 5.5.
_MAX_LANDMARK_ERROR = 7
_NOISE_GRID_SIDE = 12
_MAX_NOISE_DETECTIONS = 3


def locates_reference_face(detector: Detector) -> bool:
    """Return whether `detector` finds the face, and with true landmarks wherever it finds it."""
    detection_count = 0
    for side in _IMAGE_SIDES:
        image, expected_landmarks = draw_reference_face(side)
        [detections] = detector(image[None])
        if not len(detections.scores):
            continue
        distances = np.linalg.norm(detections.landmarks[0] - expected_landmarks, axis=1)
        crop_scale = get_transform_scale(estimate_similarity_transform(expected_landmarks))
        is_accurate = distances.mean() * crop_scale < _MAX_LANDMARK_ERROR  # False for NaN
        if not is_accurate:
            return False
        detection_count += 1
    return detection_count >= _MIN_DETECTION_COUNT


def responds_to_reference_face(detector: Detector) -> bool:
    """Return whether `detector` reports far more faces in the reference face than in noise."""
    grid_shape = (_NOISE_GRID_SIDE, _NOISE_GRID_SIDE, 3)
    noise = np.random.default_rng(0).integers(256, size=grid_shape, dtype=np.uint8)
    noise_count = 0
    face_count = 0
    for side in _IMAGE_SIDES:
        face_image, _ = draw_reference_face(side)
        face_detections, noise_detections = detector(
            np.stack([face_image, resize_image(noise, side, side)])
        )
        face_count += len(face_detections.scores)
        noise_count += len(noise_detections.scores)
        if noise_count > _MAX_NOISE_DETECTIONS:
            return False
    return face_count > 2 * noise_count
