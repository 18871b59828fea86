"""An image's hash variants find its hash after mirroring, re-encoding or another alignment."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps
from skimage import data

from kinbase.leakage.perceptual_hashes import compute_hash_variants, compute_perceptual_hashes
from kinbase.leakage.training_faces import TrainingFaces


@pytest.fixture(scope="module")
def photo():
    return Image.fromarray(data.astronaut())


@pytest.fixture(scope="module")
def training_faces(photo):
    """The face, and 45 other regions of the photo."""
    corners = [(x, y) for x in range(0, 400, 45) for y in range(220, 400, 40)]
    crops = np.stack(
        [crop_face(photo), *(photo.crop((x, y, x + 112, y + 112)) for x, y in corners)]
    )
    return TrainingFaces.from_hashes(compute_perceptual_hashes(crops), np.arange(len(crops)), [])


def crop_face(photo, shift=0, side=112):
    left = 224 + shift - side / 2
    top = 112 + shift - side / 2
    return photo.resize((112, 112), box=(left, top, left + side, top + side))


def realign(photo):
    return crop_face(photo.rotate(3, Image.Resampling.BILINEAR, center=(224, 128)), 2, 118)


def compress(image):
    file = io.BytesIO()
    image.resize((56, 56)).save(file, "JPEG", quality=50)
    return Image.open(file).resize((112, 112))


COPIES = {
    "mirrored": lambda photo: ImageOps.mirror(crop_face(photo)),
    "compressed": lambda photo: compress(crop_face(photo)),
    "realigned": realign,
    "realigned_and_mirrored": lambda photo: ImageOps.mirror(realign(photo)),
}


@pytest.mark.parametrize("copy_name", COPIES)
def test_copy_is_recognized(photo, training_faces, copy_name):
    crops = np.stack([COPIES[copy_name](photo)])
    assert training_faces.contains(compute_hash_variants(crops)).all()


def test_other_images_are_not_recognized(training_faces):
    other_photo = Image.fromarray(data.chelsea())
    crops = np.stack([crop_face(other_photo, shift) for shift in range(0, 100, 10)])
    assert not training_faces.contains(compute_hash_variants(crops)).any()


def test_first_variant_is_the_stored_hash(photo):
    crops = np.stack([crop_face(photo)])
    assert (compute_hash_variants(crops)[:, 0] == compute_perceptual_hashes(crops)).all()
