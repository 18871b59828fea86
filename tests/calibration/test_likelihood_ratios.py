"""Hypothesis tests on normal score distributions, against closed-form results."""

import numpy as np
import pytest
from scipy.stats import binomtest, norm

from kinbase.calibration.likelihood_ratios import HypothesisTest
from kinbase.calibration.score_distribution import QUANTILE_LEVELS, ScoreDistribution
from kinbase.calibration.thresholds import ThresholdCriterion

SCORE_STD = 0.1


def build_normal_distribution(mean, pair_count=10**6, family_count=500):
    return ScoreDistribution(
        quantiles=norm(mean, SCORE_STD).ppf(QUANTILE_LEVELS),
        photo_count=1,
        pair_count=pair_count,
        family_count=family_count,
        effective_sample_size=80,
    )


def build_hypothesis_test(positive_mean, goal="fpr", **counts):
    positives = build_normal_distribution(positive_mean, **counts)
    negatives = build_normal_distribution(0, **counts)
    return HypothesisTest(positives, negatives, ThresholdCriterion(goal))


def test_likelihood_ratio_equals_density_ratio():
    scores = np.array([-0.1, 0.1, 0.3])
    expected = norm(0.2, SCORE_STD).pdf(scores) / norm(0, SCORE_STD).pdf(scores)
    ratios = build_hypothesis_test(0.2).compute_likelihood_ratios(scores)
    assert ratios == pytest.approx(expected, rel=0.02)


def test_false_negative_rate_equals_normal_cdf():
    expected = norm.cdf(norm.ppf(0.8) - 2)
    assert build_hypothesis_test(0.2).false_negative_rate == pytest.approx(expected, abs=1e-3)


def test_most_accurate_threshold_is_midway_between_means():
    assert build_hypothesis_test(0.2, "accuracy").threshold == pytest.approx(0.1, abs=0.01)


def test_wilson_interval_equals_scipy():
    expected = binomtest(20, 80).proportion_ci(method="wilson")
    interval = build_normal_distribution(0).compute_wilson_interval(0.25)
    assert interval == pytest.approx(expected, abs=1e-4)


def test_likelihood_ratio_is_capped_by_family_count():
    separable_test = build_hypothesis_test(3, pair_count=30, family_count=12)
    ratios = separable_test.compute_likelihood_ratios(np.array([-9, 9]))
    assert ratios == pytest.approx([1 / 12, 12])


def test_error_rate_is_bounded_by_pair_count():
    separable_test = build_hypothesis_test(3, pair_count=30, family_count=12)
    assert separable_test.false_negative_rate == 1 / 32
