"""Threshold selection, and the check that a list is large enough for it."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_curve

from kinbase.calibration.thresholds import ThresholdCriterion, fit_thresholds
from kinbase.errors import InsufficientDataError

RNG = np.random.default_rng(0)
LABELS = RNG.integers(2, size=2000)
SCORES = (RNG.normal(size=2000) + LABELS).round(2)  # with ties
TYPES = np.repeat(["bb", "fs", "gfgs"], [950, 950, 100])
TYPED_SCORES = SCORES + 3 * (TYPES == "bb")


@pytest.mark.parametrize(
    "criterion",
    [
        ThresholdCriterion("fpr", 0.2),
        ThresholdCriterion("tpr", 0.75),
        ThresholdCriterion("accuracy"),
    ],
    ids=str,
)
def test_criterion_selects_scikit_learn_operating_point(criterion):
    fpr, tpr, thresholds = roc_curve(LABELS, SCORES, drop_intermediate=False)
    accuracies = [((threshold <= SCORES) == LABELS).mean() for threshold in thresholds]
    expected_threshold = {
        "fpr": thresholds[fpr <= 0.2][-1],
        "tpr": thresholds[tpr >= 0.75][0],
        "accuracy": thresholds[np.argmax(accuracies)],
    }[criterion.goal]
    predictions = fit_thresholds(SCORES, LABELS, None, criterion).classify(SCORES)
    np.testing.assert_array_equal(predictions, expected_threshold <= SCORES)


@pytest.fixture
def typed_thresholds():
    return fit_thresholds(TYPED_SCORES, LABELS, TYPES, ThresholdCriterion(per_type=True))


@pytest.mark.parametrize("relation", ["bb", "fs"])
def test_per_type_threshold_meets_target_fpr(typed_thresholds, relation):
    predictions = typed_thresholds.classify(TYPED_SCORES, TYPES)
    fpr = predictions[(relation == TYPES) & (LABELS == 0)].mean()
    assert fpr == pytest.approx(0.2, abs=0.01)


def test_rare_type_uses_overall_threshold(typed_thresholds):
    is_rare = TYPES == "gfgs"
    predictions = typed_thresholds.classify(TYPED_SCORES, TYPES)
    assert typed_thresholds.by_type.keys() == {"bb", "fs"}
    np.testing.assert_array_equal(
        predictions[is_rare], TYPED_SCORES[is_rare] >= typed_thresholds.overall
    )


@pytest.mark.parametrize(("row_count", "fpr", "min_count"), [(8, 0.2, "20"), (280, 0.001, "2,000")])
def test_calibrate_rejects_list_too_small_for_target_rate(
    cli, synthetic_dataset, row_count, fpr, min_count
):
    lines = synthetic_dataset.pairs.read_text().splitlines(keepends=True)
    Path("small.csv").write_text("".join(lines[: 1 + row_count]))
    message = cli.expect_error(
        InsufficientDataError,
        *("calibrate", "--model", synthetic_dataset.network, "--faces", synthetic_dataset.val),
        *("--pairs", "small.csv", "--fpr", fpr, "-o", "model"),
    )
    assert "small.csv" in message
    assert min_count in message.split()
    assert not Path("model").exists()
