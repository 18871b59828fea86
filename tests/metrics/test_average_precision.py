"""Average precision in RFIW's definition and in the standard one."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from kinbase.metrics.average_precision import compute_average_precisions


def test_rfiw_ap_is_half_the_standard_ap_for_single_late_hit():
    assert compute_average_precisions(np.array([0, 1, 0])) == (0.25, 0.5)


def test_rfiw_ap_averages_precision_before_and_at_each_hit():
    expected_rfiw_ap = (1 + (2 / 3 + 1 / 2) / 2) / 2
    actual = compute_average_precisions(np.array([1, 0, 1]))
    assert actual == pytest.approx((expected_rfiw_ap, 5 / 6))


def test_ranking_without_hits_scores_zero():
    assert compute_average_precisions(np.zeros(3)) == (0, 0)


def test_standard_ap_matches_scikit_learn():
    hits = np.random.default_rng(0).random(500) < 0.1
    _, standard_ap = compute_average_precisions(hits)
    assert standard_ap == pytest.approx(average_precision_score(hits, -np.arange(500)))
