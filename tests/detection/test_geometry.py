"""The similarity warp onto ArcFace's template."""

import cv2
import numpy as np
import pytest
from helpers import ASTRONAUT_LANDMARKS
from insightface.utils.face_align import norm_crop
from skimage.data import astronaut

from kinbase.detection.geometry import warp_face


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_warp_matches_insightface():
    landmarks = ASTRONAUT_LANDMARKS.astype(np.float32)
    difference = warp_face(astronaut(), landmarks).astype(int) - norm_crop(astronaut(), landmarks)
    assert np.abs(difference).mean() < 0.05


def test_warp_of_upscaled_image_matches_original():
    upscaled = cv2.resize(astronaut(), None, fx=5, fy=5, interpolation=cv2.INTER_CUBIC)
    actual = warp_face(upscaled, ASTRONAUT_LANDMARKS * 5 + 2.0)
    expected = warp_face(astronaut(), ASTRONAUT_LANDMARKS)
    assert np.abs(actual.astype(int) - expected).mean() < 2
