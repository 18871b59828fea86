"""Scoring and ranking a gallery against a probe with several images."""

import numpy as np
import pytest

from kinbase.matching.ranking import rank_gallery, score_probes
from kinbase.matching.scorers.cosine import CosineScorer


@pytest.mark.parametrize(
    ("aggregate", "expected"),
    [("mean", [0.5, 0.5, 0.7]), ("max", [1, 1, 0.8]), ("mean-embedding", [0.6, 0.8, 1])],
)
def test_aggregate_combines_probe_images(aggregate, expected):
    probe = np.array([[3.0, 0], [0, 4]])
    gallery = np.array([[1, 0], [0, 1], [0.6, 0.8]])
    scores = score_probes(CosineScorer(), [probe], gallery, aggregate)
    assert scores[0] == pytest.approx(expected)
    assert rank_gallery(scores)[0, 0] == np.argmax(expected)
