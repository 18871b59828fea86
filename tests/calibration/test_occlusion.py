"""The occlusion detector keeps only the kinds of occlusion that the embeddings reveal."""

import numpy as np
import pytest
from helpers import l2_normalize

from kinbase.calibration.occlusion import OcclusionDetector

EMBEDDING_SIZE = 64


@pytest.mark.parametrize(("standard_score", "expected_detection"), [(2, False), (8, True)])
def test_occlusion_is_detected_only_if_its_shift_is_large(standard_score, expected_detection):
    embeddings = l2_normalize(np.random.default_rng(0).normal(size=(2000, EMBEDDING_SIZE)))
    direction = np.eye(1, EMBEDDING_SIZE)
    detector = OcclusionDetector.fit(embeddings, standard_score * embeddings.std() * direction)
    assert detector.detect(direction).tolist() == [expected_detection]
