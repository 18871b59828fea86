"""Confidence intervals by the cluster bootstrap."""

from functools import partial

import numpy as np
import pytest

from kinbase.errors import ArgumentError
from kinbase.metrics.bootstrap import Resampling, bootstrap_metrics


def compute_map(average_precisions, weights):
    return {("map",): average_precisions @ weights / weights.sum()}


def test_map_interval_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    row_families = np.arange(190)[:, None].repeat(2, axis=1)
    true_map = 0.1  # the mean of Beta(0.8, 7.2)
    is_covered = []
    for seed in range(300):
        compute_metrics = partial(compute_map, rng.beta(0.8, 7.2, 190))
        estimates = bootstrap_metrics(compute_metrics, row_families, Resampling(200, seed))
        low, high = estimates.to_dict()["intervals"]["map"]
        is_covered.append(low < true_map < high)
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.035)


def test_negative_resample_count_is_rejected():
    with pytest.raises(ArgumentError, match="-1"):
        Resampling(resample_count=-1)
