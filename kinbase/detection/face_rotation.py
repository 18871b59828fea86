"""Choose the rotation of each face, for an image such as a page of prints that lie differently.

A rotated face leaves a "suspect": a weak detection, or one that fits the template badly. Small
windows around the suspects show cheaply in which rotations the whole image is worth searching.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from kinbase.detection.geometry import (
    estimate_similarity_transform,
    rescale_points,
    transform_points,
    warp_face,
)
from kinbase.detection.multiscale import MIN_REDETECTION_WIDTH, MultiScaleDetector
from kinbase.detection.redetection import redetect_faces
from kinbase.detection.results import DetectedFace, select_main_face
from kinbase.detection.views import View, detect_in_views
from kinbase.io.decoding import DecodedImage

MIN_ROTATION_GAIN = 1.2  # the factor by which a rotated result must be better

_MAX_SUSPECT_COUNT = 12  # in one image
_WINDOW_SIZE = 96
_WINDOW_TO_BOX_RATIO = 1.8
_WINDOW_DIAGONAL = np.array([[0, 0], [_WINDOW_SIZE - 1, _WINDOW_SIZE - 1]])

# Limits on `_compute_quality`.
_MAX_SUSPECT_QUALITY = 0.6
_MIN_NEW_FACE_QUALITY = 0.5
_MIN_REPLACEMENT_QUALITY = 0.2


class OrientedFace(NamedTuple):
    """A face, and the rotation of the image in which it was detected.

    Attributes:
        face: The face in the image's stored coordinates.
        quarter_turns: The counterclockwise rotation, from 0 to 3.
        quality: From 0 to 1, how confident, frontal and upright it was in that rotation.
    """

    face: DetectedFace
    quarter_turns: int
    quality: float

    @classmethod
    def from_rotated_faces(
        cls, faces: Sequence[DetectedFace], image: DecodedImage, quarter_turns: int
    ) -> list[Self]:
        """Convert the `faces` of `image.rotate(quarter_turns)`, from left to right there."""
        rotated_size = image.rotate(quarter_turns).size
        return [
            cls(
                face.undo_rotation(quarter_turns, rotated_size) if quarter_turns else face,
                quarter_turns,
                _compute_quality(face),
            )
            for face in sorted(faces, key=lambda face: face.box[0])
        ]


class _Trial(NamedTuple):
    """One rotation of the window around a suspect."""

    window: DecodedImage
    quarter_turns: int
    window_to_image: np.ndarray  # a 2×3 transform into the equally rotated image
    min_quality: float


def select_suspects(
    faces: Sequence[DetectedFace], raw_detections: Sequence[DetectedFace]
) -> list[tuple[DetectedFace, float]]:
    """Return the detections that may be rotated faces, each with the quality to exceed.

    Args:
        faces: The accepted faces of an image.
        raw_detections: All detections in the image's views, including weak and rejected ones.
    """
    suspects = [(face, _compute_quality(face)) for face in faces]
    for detection in sorted(raw_detections, key=lambda face: face.score, reverse=True):
        if len(suspects) == len(faces) + _MAX_SUSPECT_COUNT:
            break
        if detection.width >= MIN_REDETECTION_WIDTH and not any(
            face.overlaps(detection) for face, _ in suspects
        ):
            suspects.append((detection, 0))
    suspects = [
        (face, quality)
        for face, quality in suspects
        if quality < _MAX_SUSPECT_QUALITY and face.width >= MIN_REDETECTION_WIDTH
    ]
    suspects.sort(key=lambda suspect: suspect[0].score * (1 - suspect[1]), reverse=True)
    return suspects[:_MAX_SUSPECT_COUNT]


def find_rotated_faces(
    detector: MultiScaleDetector,
    image: DecodedImage,
    suspects: Sequence[tuple[DetectedFace, float]],
) -> dict[int, list[DetectedFace]]:
    """Return the suspects that are clear faces when rotated.

    Returns:
        For each such number of quarter turns, the faces in the coordinates of that rotation.
    """
    trials = [trial for face, quality in suspects for trial in _make_trials(image, face, quality)]
    views = [View(trial.window.get_pixels(), trial.window.size) for trial in trials]
    window_detections = detect_in_views(detector.detector, views, detector.batch_size)
    candidates = [
        (trial, face)
        for trial, detections in zip(trials, window_detections, strict=True)
        if (face := select_main_face(detections.to_faces(), trial.window.size))
        and face.upright_score > _MIN_NEW_FACE_QUALITY
    ]
    redetections = redetect_faces(
        detector.detector, [(trial.window, face) for trial, face in candidates], detector.batch_size
    )
    faces_by_turns = defaultdict(list)
    for (trial, _), face in zip(candidates, redetections, strict=True):
        if face and _compute_quality(face) > trial.min_quality:
            box = transform_points(face.box.reshape(2, 2), trial.window_to_image).ravel()
            landmarks = transform_points(face.landmarks, trial.window_to_image)
            faces_by_turns[trial.quarter_turns].append(replace(face, box=box, landmarks=landmarks))
    return faces_by_turns


def merge_faces(faces: list[OrientedFace], candidates: list[OrientedFace]) -> list[OrientedFace]:
    """Add each clear candidate, which replaces the same face in `faces` if it is better."""
    accepted_candidates = []
    for candidate in candidates:
        qualities = [other.quality for other in faces if other.face.overlaps(candidate.face)]
        min_quality = _MIN_NEW_FACE_QUALITY
        if qualities:
            min_quality = max(_MIN_REPLACEMENT_QUALITY, MIN_ROTATION_GAIN * max(qualities))
        if candidate.quality > min_quality:
            faces = [other for other in faces if not other.face.overlaps(candidate.face)]
            accepted_candidates.append(candidate)
    return faces + accepted_candidates


def _compute_quality(face: DetectedFace) -> float:
    return face.upright_score * min(1, face.relative_confidence)


def _make_trials(image: DecodedImage, suspect: DetectedFace, quality: float) -> list[_Trial]:
    pixels = image.get_pixels(min_side=0)  # as already decoded
    source_corners = rescale_points(_get_window_corners(suspect), image.size, pixels)
    window = DecodedImage(warp_face(pixels, source_corners, _WINDOW_DIAGONAL, _WINDOW_SIZE))
    min_quality = max(_MIN_NEW_FACE_QUALITY, MIN_ROTATION_GAIN * quality)
    trials = []
    for quarter_turns in (1, 2, 3):
        rotated_suspect = suspect.undo_rotation(4 - quarter_turns, image.size)
        transform = estimate_similarity_transform(
            _WINDOW_DIAGONAL, _get_window_corners(rotated_suspect)
        )
        trials.append(_Trial(window.rotate(quarter_turns), quarter_turns, transform, min_quality))
    return trials


def _get_window_corners(face: DetectedFace) -> np.ndarray:
    """Return the top left and bottom right of a square around `face`, as pixel centers."""
    corners = face.box.reshape(2, 2) - 0.5
    side = _WINDOW_TO_BOX_RATIO * (corners[1] - corners[0]).max()
    return np.asarray(corners.mean(0) + side * np.array([[-0.5], [0.5]]))
