"""Each face on a page of prints gets its own rotation, with the published detectors."""

import numpy as np
import pytest
from helpers import ASTRONAUT_LANDMARKS
from PIL import Image
from skimage.data import astronaut, coffee

import kinbase
from kinbase.backends.compute import ComputeConfig
from kinbase.detection.face_search import find_faces
from kinbase.detection.loading import load_detector
from kinbase.detection.multiscale import MultiScaleDetector
from kinbase.io.decoding import DecodedImage
from kinbase.models.sources import resolve_model

PRINT_SIDE = 260
PRINT = astronaut()[:PRINT_SIDE, 100 : 100 + PRINT_SIDE]


@pytest.fixture(scope="module", params=["mobilenet0.25_Final.pth", "det_500m.onnx"])
def face_detector(request, published_models):
    source = resolve_model(published_models / request.param, "detector")
    return load_detector(source, ComputeConfig(device="cpu"))


def make_page(turns_by_print):
    return np.hstack([np.rot90(PRINT, quarter_turns) for quarter_turns in turns_by_print])


def get_expected_landmarks(turns_by_print):
    """Locate each landmark by rotating an image in which its pixel is marked."""
    markers = np.zeros((5, PRINT_SIDE, PRINT_SIDE), bool)
    markers[range(5), ASTRONAUT_LANDMARKS[:, 1], ASTRONAUT_LANDMARKS[:, 0] - 100] = True
    return [
        np.argwhere(np.rot90(markers, quarter_turns, (1, 2)))[:, :0:-1] + (index * PRINT_SIDE, 0)
        for index, quarter_turns in enumerate(turns_by_print)
    ]


def find_page_faces(face_detector, page):
    [faces] = find_faces(MultiScaleDetector(face_detector), [DecodedImage(page)], thorough=False)
    return faces


@pytest.mark.parametrize(
    "turns_by_print", [(0, 1), (0, 2), (3, 0), (2, 2, 0), (0, 1, 2, 3)], ids=str
)
def test_each_print_has_true_landmarks_from_left_to_right(face_detector, turns_by_print):
    faces = find_page_faces(face_detector, make_page(turns_by_print))
    landmarks = [face.landmarks for face in faces]
    np.testing.assert_allclose(landmarks, get_expected_landmarks(turns_by_print), atol=7)


@pytest.mark.parametrize("quarter_turns", [1, 2])
def test_rotated_face_is_found_without_any_upright_response(face_detector, quarter_turns):
    page = make_page((0, quarter_turns))
    [reference] = face_detector(PRINT[None])

    def detect_only_clear_faces(images, min_score):
        return face_detector(images, 0.9 * float(reference.scores[0]))

    landmarks = [face.landmarks for face in find_page_faces(detect_only_clear_faces, page)]
    np.testing.assert_allclose(landmarks, get_expected_landmarks((0, quarter_turns)), atol=7)


def test_upright_page_costs_less_than_a_second_search(face_detector):
    page = np.hstack([make_page((0,)), coffee()[:PRINT_SIDE, 200:500]])
    pixel_counts = []

    def detect_and_record(images, min_score):
        pixel_counts.append(images[..., 0].size)
        return face_detector(images, min_score)

    assert len(find_page_faces(detect_and_record, page)) == 1
    assert sum(pixel_counts) < 2 * page[..., 0].size


def test_upside_down_print_matches_upright_portrait(sface, detector):
    result = kinbase.search(PRINT, [make_page((0, 2))], model=sface, detector=detector)
    assert [match["score"] > 0.9 for match in result["matches"]] == [True, True]


def test_transparent_face_is_not_found(sface, detector):
    alpha = np.tile(np.repeat(np.uint8([255, 0]), PRINT_SIDE), (PRINT_SIDE, 1))
    Image.fromarray(np.dstack([make_page((0, 0)), alpha])).save("cutout.png")
    result = kinbase.embed("cutout.png", model=sface, detector=detector, all_faces=True)
    assert [box[0] < PRINT_SIDE for box in result.boxes] == [True]
