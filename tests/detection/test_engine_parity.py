"""The detector's output on different engines."""

import numpy as np
import pytest
from skimage.data import astronaut

from kinbase.backends.compute import ComputeConfig
from kinbase.detection.loading import load_detector
from kinbase.models.sources import resolve_model


@pytest.mark.parametrize(("height", "width"), [(124, 108), (203, 150)])
def test_openvino_and_torch_detect_same_landmarks(detector, height, width):
    images = np.ascontiguousarray(astronaut()[None, 55 : 55 + height, 170 : 170 + width])
    source = resolve_model(detector, "detector")
    [actual] = load_detector(source, ComputeConfig("openvino", "cpu"))(images)
    [expected] = load_detector(source, ComputeConfig("torch", "cpu"))(images)
    assert len(actual.scores) == 1
    np.testing.assert_allclose(actual.landmarks, expected.landmarks, rtol=0, atol=0.01)
