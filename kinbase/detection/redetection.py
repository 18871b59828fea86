"""Confirm a face by detecting it again, upright and at the detector's best scale.

This rejects false positives such as a neck or hair. It also exposes a wrong rotation, which puts
the five landmarks far from the template.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kinbase.constants import CROP_SHAPE, CROP_SIZE
from kinbase.detection.detector import MIN_SCORE, Detector
from kinbase.detection.geometry import (
    ARCFACE_TEMPLATE,
    estimate_similarity_transform,
    rescale_points,
    transform_points,
    warp_face,
)
from kinbase.detection.results import DetectedFace, Detections
from kinbase.detection.views import View, detect_in_views
from kinbase.io.decoding import DecodedImage

_WINDOW_SIZE = 128
_WINDOW_SCALE = 0.7  # relative to an aligned crop; leaves room for the hair and the chin
_WINDOW_TEMPLATE = ARCFACE_TEMPLATE * _WINDOW_SCALE + (_WINDOW_SIZE - CROP_SIZE * _WINDOW_SCALE) / 2

# Limits on the landmarks' mean distance from the template, in pixels of an aligned crop. 99% of
# aligned faces are below the first, and 99% of FIW's resized but unaligned faces are above it.
_MAX_ALIGNED_DISTANCE = 7.3
_MAX_SAME_FACE_DISTANCE = 25


def detect_aligned_faces(
    detector: Detector, crops: Sequence[np.ndarray], batch_size: int | None
) -> list[bool]:
    """Return, for each 112×112 crop, whether it has a face whose landmarks match the template."""
    views = [View(crop, CROP_SHAPE) for crop in crops]
    return [
        bool((_compute_distances(detections, ARCFACE_TEMPLATE) < _MAX_ALIGNED_DISTANCE).any())
        for detections in detect_in_views(detector, views, batch_size)
    ]


def redetect_faces(
    detector: Detector,
    candidates: Sequence[tuple[DecodedImage, DetectedFace]],
    batch_size: int | None,
) -> list[DetectedFace | None]:
    """Return each face with refined landmarks and a `template_fit`, or None if it is rejected."""
    views = [_make_window_view(image, face) for image, face in candidates]
    window_detections = detect_in_views(detector, views, batch_size)
    return [
        _refine_face(face, detections)
        for (_, face), detections in zip(candidates, window_detections, strict=True)
    ]


def _compute_distances(detections: Detections, template: np.ndarray) -> np.ndarray:
    """Return each face's mean landmark distance from `template`."""
    return np.asarray(np.linalg.norm(detections.landmarks - template, axis=2).mean(1))


def _make_window_view(image: DecodedImage, face: DetectedFace) -> View:
    pixels = image.get_pixels(min_side=0)  # as already decoded: more detail is not worth its cost
    landmarks = rescale_points(face.landmarks, image.size, pixels)
    window = warp_face(pixels, landmarks, _WINDOW_TEMPLATE, _WINDOW_SIZE)
    return View(window, (_WINDOW_SIZE, _WINDOW_SIZE))


def _refine_face(face: DetectedFace, window_detections: Detections) -> DetectedFace | None:
    distances = _compute_distances(window_detections, _WINDOW_TEMPLATE) / _WINDOW_SCALE
    if not (distances < _MAX_SAME_FACE_DISTANCE).any():
        return None
    match = window_detections.to_faces()[distances.argmin()]
    window_to_image = estimate_similarity_transform(_WINDOW_TEMPLATE, face.landmarks)
    template_fit = match.frontalness / (1 + (distances.min() / _MAX_ALIGNED_DISTANCE) ** 4)
    # A weak candidate takes the score of its redetection.
    scored_face = match if face.score < MIN_SCORE else face
    return replace(
        face,
        landmarks=transform_points(match.landmarks, window_to_image),
        score=scored_face.score,
        relative_confidence=scored_face.relative_confidence,
        template_fit=float(template_fit),
    )
