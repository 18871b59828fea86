"""Which views are searched and which faces are kept, with stub detectors."""

import numpy as np
import pytest
from insightface.utils.face_align import arcface_dst

from kinbase.detection.face_search import find_faces
from kinbase.detection.multiscale import MultiScaleDetector
from kinbase.detection.results import Detections
from kinbase.io.decoding import DecodedImage

CROP_SHAPE = (124, 108)
# left, top, right, bottom, score
BORDER_FACE = (70, -5, 150, 110, 1)
CENTRAL_FACE = (25, 30, 80, 100, 0.9)


@pytest.mark.parametrize(("thorough", "expected_side"), [(True, 2048), (False, 800)])
def test_only_thorough_search_uses_finest_view_of_empty_photo(thorough, expected_side):
    view_sides = []

    def detect_nothing(images, min_score):
        view_sides.append(max(images.shape))
        return [Detections(np.zeros((0, 4)), np.zeros((0, 5, 2)), np.zeros(0))] * len(images)

    photo = DecodedImage(np.zeros((3000, 4000, 3), np.uint8))
    assert find_faces(MultiScaleDetector(detect_nothing), [photo], thorough) == [[]]
    assert max(view_sides) == expected_side


@pytest.mark.parametrize(
    ("scored_boxes", "expected_scores"), [([BORDER_FACE, CENTRAL_FACE], [0.9]), ([BORDER_FACE], [])]
)
def test_face_on_border_of_tight_crop_is_ignored(scored_boxes, expected_scores):
    def detect_at_native_size(images, min_score):
        is_native_size = images.shape[1:3] == CROP_SHAPE
        rows = np.array(scored_boxes if is_native_size else [], float).reshape(-1, 5)
        return [Detections(rows[:, :4], rows[:, None, :2] + arcface_dst / 2, rows[:, 4])]

    crop = DecodedImage(np.zeros((*CROP_SHAPE, 3), np.uint8))
    [faces] = MultiScaleDetector(detect_at_native_size).detect_in_tight_crops([crop])
    assert [face.score for face in faces] == expected_scores
