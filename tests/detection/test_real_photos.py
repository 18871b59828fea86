"""Which faces the published detectors find in a real photo, and what they reject."""

import cv2
import numpy as np
import pytest
from helpers import ASTRONAUT_LANDMARKS, l2_normalize
from skimage import data

import kinbase
from kinbase.detection.geometry import warp_face
from kinbase.embedding.face_selection import AmbiguousFaceError

PHOTO = data.astronaut()
FACE = PHOTO[20:220, 130:320]
BLURRED_FACE = cv2.GaussianBlur(FACE, (0, 0), 3)
ALIGNED_CROP = warp_face(PHOTO, ASTRONAUT_LANDMARKS)


@pytest.fixture(scope="module", params=["mobilenet0.25_Final.pth", "det_500m.onnx"])
def detector_path(request, published_models):
    return published_models / request.param


@pytest.fixture(scope="module")
def model(detector_path, sface):
    return kinbase.load(sface, detector=detector_path, cache=False)


def rescale_image(image, factor):
    interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC
    return cv2.resize(image, None, fx=factor, fy=factor, interpolation=interpolation)


def join_side_by_side(left, right):
    """Join two images, and pad every edge but the right one."""
    return np.pad(np.hstack([left, right]), ((60, 60), (60, 0), (0, 0)), "edge")


def test_large_portrait_has_one_face_and_objects_have_none(model, capfd):
    portrait = rescale_image(PHOTO[:330, 100:360], 6)
    objects = [rescale_image(image, 3) for image in (data.coffee(), data.rocket())]
    result = model.embed([portrait, *objects], all_faces=True)
    assert result.paths == ["0"]
    assert result.no_face == ["1", "2"]
    assert "onnxruntime" not in capfd.readouterr().err


@pytest.mark.parametrize("factor", [0.45, 1, 3])
def test_rotated_photo_yields_same_face_as_upright(model, factor):
    photo = rescale_image(PHOTO[:400, 60:420], factor)
    result = model.embed([np.rot90(photo, turns) for turns in range(4)], all_faces=True)
    assert result.paths == ["0", "1", "2", "3"]
    assert (l2_normalize(result.embeddings) @ l2_normalize(result.embeddings[0])).min() > 0.93
    left, top, right, bottom = result.boxes[0]
    width = photo.shape[1]
    np.testing.assert_allclose(result.boxes[1], [top, width - right, bottom, width - left], atol=2)


@pytest.mark.parametrize("bystander", [BLURRED_FACE, FACE[:, :100]], ids=["blurred", "truncated"])
def test_verify_ignores_bystander(model, bystander):
    assert model.verify(join_side_by_side(FACE, bystander), FACE)["score"] > 0.9


def test_all_faces_includes_blurred_bystander(model):
    assert len(model.embed(join_side_by_side(FACE, BLURRED_FACE), all_faces=True).paths) == 2


def test_two_clear_faces_are_ambiguous(model):
    with pytest.raises(AmbiguousFaceError) as error:
        model.verify(join_side_by_side(FACE, FACE[:, ::-1]), FACE)
    assert len(error.value.faces) == 2


def test_crop_sized_image_is_realigned_unless_it_is_aligned_face(model, sface):
    thumbnail = cv2.resize(PHOTO[:260, 100:360], (112, 112), interpolation=cv2.INTER_AREA)
    faces = [ALIGNED_CROP, thumbnail, np.rot90(ALIGNED_CROP)]
    realigned = model.embed(faces)
    unaligned = l2_normalize(kinbase.embed(faces, model=sface, aligned=True).embeddings)
    cosines = l2_normalize(realigned.embeddings) @ unaligned[0]
    assert realigned.missed.tolist() == [False] * 3
    assert cosines[0] > 0.999
    assert cosines.min() > 0.75
    assert (unaligned[1:] @ unaligned[0]).max() < 0.5


def test_crop_sized_image_without_face_is_flagged(model):
    coffee = cv2.resize(data.coffee(), (112, 112))
    blank = np.full((112, 112, 3), 255, np.uint8)
    noise = np.random.default_rng(0).integers(256, size=(112, 112, 3), dtype=np.uint8)
    assert model.embed([coffee, blank, noise]).missed.tolist() == [True] * 3


@pytest.mark.parametrize("is_aligned", [True, False])
def test_sample_decides_alignment_of_large_collection(detector_path, is_aligned):
    image = ALIGNED_CROP if is_aligned else cv2.resize(PHOTO[60:175, 170:280], (112, 112))
    images = np.repeat(image[None], 150, 0)
    images[:, 0, 0, 0] = range(150)  # gives each image its own content hash
    crops = kinbase.crop(images, detector=detector_path).crops
    is_unchanged = (crops == images).all((1, 2, 3))
    assert (is_unchanged == is_aligned).all()
