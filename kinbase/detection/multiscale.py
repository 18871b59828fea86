"""Coarse-to-fine detection of upright faces of any size.

A "tight crop" is a small image whose main face covers its center; any larger image is a "photo".
A "weak candidate" is a detection below `MIN_SCORE`, which counts only if redetection confirms it.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kinbase.detection.detector import MIN_SCORE, Detector
from kinbase.detection.redetection import redetect_faces
from kinbase.detection.results import DetectedFace, select_main_face
from kinbase.detection.views import View, detect_in_views
from kinbase.io.decoding import DecodedImage, ImageSize

# Long sides of images.
_MAX_SINGLE_VIEW_SIDE = 640
_LARGE_PHOTO_SIDE = 2048

# Long sides of views.
_MIN_VIEW_SIDE = 32
_COARSE_VIEW_SIDE = 320
_FINE_VIEW_SIDE = 800
_ROTATED_VIEW_SCALE = 0.4  # relative to a fine view, so that three cost half as much as it
# (long side, padding fraction). A face that fills the image needs context around it, and a blurred
# face looks sharp in a small view.
_PADDED_VIEWS = ((128, 0.25), (192, 0.5), (64, 0.5))

# Face widths in a view. A face below the first suggests that a finer view has more. A face below
# the second gets better landmarks from redetection.
_SMALL_FACE_VIEW_WIDTH = 22
_MIN_ACCURATE_VIEW_WIDTH = 60
MIN_REDETECTION_WIDTH = 26  # in the image's pixels

_MIN_GOOD_FRONTALNESS = 0.7
_MIN_WEAK_CANDIDATE_SCORE = 0.02
_MIN_RAW_DETECTION_SCORE = 0.1
_MAX_WEAK_CANDIDATES = 8  # in one view: foliage yields any number of them
_MIN_CONFIRMING_CONFIDENCE = 0.95
# A profile fails redetection, and a tight crop rarely lacks a face, so this confidence suffices.
_MIN_TIGHT_CROP_CONFIDENCE = 0.6

type FacesByImage = list[list[DetectedFace]]


class _Candidate(NamedTuple):
    """A detection that awaits redetection."""

    image_index: int
    face: DetectedFace
    view_width: float  # of the face, in the view where it was detected


@dataclass(frozen=True)
class MultiScaleDetector:
    """Runs a detector at several scales. Each method assumes that its images are upright.

    Attributes:
        detector: The single-scale detector.
        batch_size: As in `detect_in_views`.
        raw_detections: The detections in all views of each photo that was searched, including the
            weak and the rejected ones.
    """

    detector: Detector
    batch_size: int | None = None
    raw_detections: defaultdict[DecodedImage, list[DetectedFace]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def detect_in_tight_crops(
        self, crops: Sequence[DecodedImage], redetect_all: bool = False
    ) -> FacesByImage:
        """Try one view after another until a face covers the center of each crop.

        Args:
            crops: Images whose long side is at most `MAX_TIGHT_CROP_SIDE`.
            redetect_all: Also redetect the confident faces, which doubles the cost.
        """
        native_sides = [max(crop.long_side, _MIN_VIEW_SIDE) for crop in crops]
        faces_by_crop = [
            _remove_border_faces(faces, crop.size)
            for faces, crop in zip(self._detect_at_scales(crops, native_sides), crops, strict=True)
        ]
        for side, padding_fraction in (*_PADDED_VIEWS, (_COARSE_VIEW_SIDE, 0)):
            pending_indices = [
                index
                for index, crop in enumerate(crops)
                if not _has_centered_main_face(faces_by_crop[index], crop.size)
            ]
            if not pending_indices:
                break
            pending_crops = [crops[index] for index in pending_indices]
            retried_faces = self._detect_at_scales(
                pending_crops, [side] * len(pending_crops), padding_fraction
            )
            for index, faces in zip(pending_indices, retried_faces, strict=True):
                faces = _remove_border_faces(faces, crops[index].size)
                if not faces_by_crop[index] or _has_centered_main_face(faces, crops[index].size):
                    faces_by_crop[index] = [replace(face, is_retried=True) for face in faces]
        return self._confirm_uncertain_faces(faces_by_crop, crops, math.inf if redetect_all else 1)

    def detect_large_faces(self, photos: Sequence[DecodedImage]) -> FacesByImage:
        """Detect in one coarse view of each photo, and in a padded view if that has no face."""
        faces_by_photo: FacesByImage = [[] for _ in photos]
        first_sides = {index: _choose_first_side(photo) for index, photo in enumerate(photos)}
        self._add_new_faces(faces_by_photo, photos, first_sides)
        side, padding_fraction = _PADDED_VIEWS[0]
        retry_sides = {index: side for index, faces in enumerate(faces_by_photo) if not faces}
        self._add_new_faces(faces_by_photo, photos, retry_sides, padding_fraction)
        return faces_by_photo

    def add_small_faces(
        self, images: Sequence[DecodedImage], large_faces: Sequence[list[DetectedFace]]
    ) -> FacesByImage:
        """Return `large_faces` and the further faces that finer views of large photos show."""
        view_sides = {
            index: _choose_fine_side(image)
            for index, image in enumerate(images)
            if image.long_side > _MAX_SINGLE_VIEW_SIDE
        }
        return self._detect_in_finer_views([[*faces] for faces in large_faces], images, view_sides)

    def detect_tiny_faces(self, images: Sequence[DecodedImage]) -> FacesByImage:
        """Detect in views that are fine enough for a 30 px face in a photo of any size."""
        view_sides = {
            index: max(image.long_side // 2, min(image.long_side, _LARGE_PHOTO_SIDE))
            for index, image in enumerate(images)
            if image.long_side > _FINE_VIEW_SIDE
        }
        return self._detect_in_finer_views([[] for _ in images], images, view_sides)

    def add_rotated_detections(self, photos: Sequence[DecodedImage]) -> None:
        """Extend `raw_detections` from a small view of each photo in its other three rotations."""
        rotations = [*itertools.product(photos, (1, 2, 3))]
        faces_by_rotation = self._detect_at_scales(
            [photo.rotate(quarter_turns) for photo, quarter_turns in rotations],
            [round(_ROTATED_VIEW_SCALE * _choose_fine_side(photo)) for photo, _ in rotations],
        )
        for (photo, quarter_turns), faces in zip(rotations, faces_by_rotation, strict=True):
            rotated_size = photo.rotate(quarter_turns).size
            self.raw_detections[photo] += [
                face.undo_rotation(quarter_turns, rotated_size) for face in faces
            ]

    def _detect_at_scales(
        self,
        images: Sequence[DecodedImage],
        view_sides: Sequence[int],
        padding_fraction: float = 0,
        min_score: float = MIN_SCORE,
    ) -> FacesByImage:
        views = [
            View.from_pixels(image.get_pyramid_level(side), image.size, side, padding_fraction)
            for image, side in zip(images, view_sides, strict=True)
        ]
        return [
            detections.to_faces()
            for detections in detect_in_views(self.detector, views, self.batch_size, min_score)
        ]

    def _confirm_uncertain_faces(
        self, faces_by_crop: FacesByImage, crops: Sequence[DecodedImage], min_confidence: float
    ) -> FacesByImage:
        """Redetect the faces whose relative confidence is below `min_confidence`."""
        uncertain_faces = [
            (index, face)
            for index, faces in enumerate(faces_by_crop)
            for face in faces
            if face.relative_confidence < min_confidence
        ]
        redetections = redetect_faces(
            self.detector,
            [(crops[index], face) for index, face in uncertain_faces],
            self.batch_size,
        )
        confirmed_faces = [
            [face for face in faces if face.relative_confidence >= min_confidence]
            for faces in faces_by_crop
        ]
        for (index, face), redetection in zip(uncertain_faces, redetections, strict=True):
            if redetection or face.relative_confidence >= _MIN_TIGHT_CROP_CONFIDENCE:
                template_fit = redetection.template_fit if redetection else 0
                confirmed_faces[index].append(replace(face, template_fit=template_fit))
        return confirmed_faces

    def _detect_in_finer_views(
        self,
        faces_by_image: FacesByImage,
        images: Sequence[DecodedImage],
        view_sides: dict[int, int],
    ) -> FacesByImage:
        """Extend `faces_by_image`, doubling each view's side for as long as it has a small face."""
        while view_sides:
            self._add_new_faces(faces_by_image, images, view_sides, is_fine_view=True)
            next_sides = {}
            for index, side in view_sides.items():
                image_side = images[index].long_side
                has_small_face = any(
                    face.width * side / image_side < _SMALL_FACE_VIEW_WIDTH
                    for face in faces_by_image[index]
                )
                if has_small_face and 1.1 * side < image_side:
                    next_sides[index] = min(2 * side, image_side)
            view_sides = next_sides
        return faces_by_image

    def _add_new_faces(
        self,
        faces_by_image: FacesByImage,
        images: Sequence[DecodedImage],
        view_sides: dict[int, int],
        padding_fraction: float = 0,
        is_fine_view: bool = False,
    ) -> None:
        """Append to `faces_by_image` the new faces in one view of some images.

        Args:
            faces_by_image: The faces found so far, modified in place.
            images: All images, in the order of `faces_by_image`.
            view_sides: The long side of the view, by the index of each image to search.
            padding_fraction: The views' padding, relative to their long side.
            is_fine_view: Whether to consider weak candidates too.
        """
        view_faces = self._detect_at_scales(
            [images[index] for index in view_sides],
            [*view_sides.values()],
            padding_fraction,
            _MIN_WEAK_CANDIDATE_SCORE if is_fine_view else _MIN_RAW_DETECTION_SCORE,
        )
        is_retried = is_fine_view or bool(padding_fraction)
        candidates = []
        for (index, side), faces in zip(view_sides.items(), view_faces, strict=True):
            self.raw_detections[images[index]] += [
                face for face in faces if face.score >= _MIN_RAW_DETECTION_SCORE
            ]
            view_scale = side / images[index].long_side
            candidates += [
                _Candidate(index, replace(face, is_retried=is_retried), face.width * view_scale)
                for face in _select_candidate_faces(faces, view_scale)
                if (is_fine_view or face.score >= MIN_SCORE)
                and not any(other.contains_center(face) for other in faces_by_image[index])
            ]

        redetections = self._redetect_candidates(candidates, images)
        for candidate_index, (image_index, face, view_width) in enumerate(candidates):
            # A face that is too small to redetect stays as it is.
            refined_face = redetections.get(candidate_index, face)
            if not refined_face:
                continue
            if face.score < MIN_SCORE and not _confirms_weak_candidate(refined_face):
                continue
            if (
                view_width >= _MIN_ACCURATE_VIEW_WIDTH
                and refined_face.frontalness > _MIN_GOOD_FRONTALNESS
            ):
                refined_face = replace(refined_face, landmarks=face.landmarks)
            image_faces = faces_by_image[image_index]
            if refined_face is face or not any(
                other.coincides_with(refined_face) for other in image_faces
            ):
                image_faces.append(refined_face)

    def _redetect_candidates(
        self, candidates: Sequence[_Candidate], images: Sequence[DecodedImage]
    ) -> dict[int, DetectedFace | None]:
        """Return the redetection of each candidate that is wide enough, by candidate index."""

        def redetect_by_index(faces: dict[int, DetectedFace]) -> dict[int, DetectedFace | None]:
            pairs = [(images[candidates[index].image_index], face) for index, face in faces.items()]
            results = redetect_faces(self.detector, pairs, self.batch_size)
            return dict(zip(faces, results, strict=True))

        wide_faces = {
            index: candidate.face
            for index, candidate in enumerate(candidates)
            if candidate.face.width >= MIN_REDETECTION_WIDTH
        }
        redetections = redetect_by_index(wide_faces)
        # A weak candidate's landmarks are too rough to measure a template fit, so one that is now
        # confident but fits badly is redetected once more, from its refined landmarks.
        badly_fitting_faces = {
            index: face
            for index, face in redetections.items()
            if face
            and candidates[index].face.score < MIN_SCORE
            and face.relative_confidence >= _MIN_CONFIRMING_CONFIDENCE
            and not _confirms_weak_candidate(face)
        }
        return redetections | redetect_by_index(badly_fitting_faces)


def _choose_first_side(photo: DecodedImage) -> int:
    if photo.long_side <= _MAX_SINGLE_VIEW_SIDE:
        return max(photo.long_side, _MIN_VIEW_SIDE)
    return _COARSE_VIEW_SIDE


def _choose_fine_side(photo: DecodedImage) -> int:
    """Return a view side that shows a 30 px face, or a 60 px face in a photo above 2,048 px."""
    if photo.long_side <= _LARGE_PHOTO_SIDE:
        reduction = 2
    elif photo.long_side <= 2 * _LARGE_PHOTO_SIDE:
        reduction = 5
    else:
        reduction = 4
    return min(photo.long_side, max(_FINE_VIEW_SIDE, photo.long_side // reduction))


def _select_candidate_faces(faces: Sequence[DetectedFace], view_scale: float) -> list[DetectedFace]:
    """Return the confident faces, and the first few weak ones that are small in this view."""
    confident_faces = [face for face in faces if face.score >= MIN_SCORE]
    weak_faces = [
        face
        for face in faces
        if face.score < MIN_SCORE
        and MIN_REDETECTION_WIDTH <= face.width < _SMALL_FACE_VIEW_WIDTH / view_scale
    ]
    return confident_faces + weak_faces[:_MAX_WEAK_CANDIDATES]


def _confirms_weak_candidate(redetection: DetectedFace) -> bool:
    return (
        redetection.relative_confidence >= _MIN_CONFIRMING_CONFIDENCE
        and redetection.frontalness >= _MIN_GOOD_FRONTALNESS / 2
    )


def _covers_center(face: DetectedFace, image_size: ImageSize) -> bool:
    top_left, bottom_right = face.get_relative_corners(image_size)
    return bool(((top_left < 0.5) & (bottom_right > 0.5)).all())


def _is_clear_of_border(face: DetectedFace, image_size: ImageSize) -> bool:
    top_left, bottom_right = face.get_relative_corners(image_size)
    return bool(((top_left > 0.02) & (bottom_right < 0.98)).all())


def _has_centered_main_face(faces: Sequence[DetectedFace], image_size: ImageSize) -> bool:
    main_face = select_main_face(faces, image_size)
    return main_face is not None and _covers_center(main_face, image_size)


def _remove_border_faces(faces: Sequence[DetectedFace], crop_size: ImageSize) -> list[DetectedFace]:
    """Remove the faces of neighbors, which touch a tight crop's border and miss its center."""
    return [
        face
        for face in faces
        if _covers_center(face, crop_size) or _is_clear_of_border(face, crop_size)
    ]
