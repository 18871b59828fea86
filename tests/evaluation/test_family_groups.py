"""Metrics within the groups of `--groups`, and against hard negatives."""

from pathlib import Path

import numpy as np
import pytest
from helpers import read_csv
from sklearn.metrics import roc_auc_score

FIRST_LATE_FAMILY = 27


@pytest.fixture
def list_arguments(synthetic_dataset):
    """The validation pairs, with two groups that cover every family but F0032."""
    lines = [
        f"f{family:04};{'Early' if family < FIRST_LATE_FAMILY else 'late'}"
        for family in range(21, 32)
    ]
    Path("groups.csv").write_text("\n".join(["Family;Group", *lines]))
    pairs = synthetic_dataset.pairs
    return ("--track", 1, "--pairs", pairs, "--groups", "groups.csv", "--resamples", 20)


@pytest.fixture
def evaluate_command(synthetic_dataset, list_arguments):
    model = synthetic_dataset.model_directory
    return ("evaluate", *list_arguments, "--model", model, "--faces", synthetic_dataset.val)


@pytest.fixture
def evaluate_result(cli, evaluate_command):
    return cli.get_json(*evaluate_command, "--scores", "scores.csv")


@pytest.fixture
def score_result(cli, list_arguments, evaluate_result):
    return cli.get_json("score", "scores.csv", *list_arguments)


@pytest.fixture
def early_group(synthetic_dataset, evaluate_result):
    """The labels and the scores of the rows whose faces are both in the group Early."""
    rows = zip(read_csv(synthetic_dataset.pairs), read_csv("scores.csv"), strict=True)
    labeled_scores = [
        (pair["label"], score_row["score"])
        for pair, score_row in rows
        if max(pair["p1"], pair["p2"]) < f"F{FIRST_LATE_FAMILY:04}"
    ]
    return np.array(labeled_scores, float).T


def test_group_metrics_equal_scikit_learn(score_result, early_group):
    labels, scores = early_group
    metrics = score_result["by_group"]["Early"]
    expected_fpr = (scores[labels == 0] >= score_result["threshold"]).mean()
    assert metrics["auc"] == pytest.approx(roc_auc_score(labels, scores))
    assert metrics["fpr"] == pytest.approx(expected_fpr)


def test_evaluate_samples_extra_negatives_for_small_group(
    evaluate_result, score_result, early_group
):
    labels, _ = early_group
    metrics = evaluate_result["by_group"]["Early"]
    assert metrics["rows"] == labels.sum() + 4000
    assert metrics["tpr"] == pytest.approx(score_result["by_group"]["Early"]["tpr"])


def test_family_without_group_is_noted(evaluate_result):
    assert any("F0032" in note for note in evaluate_result["notes"])


def test_evaluate_reports_cllr_against_hard_negatives(evaluate_result):
    assert 0 < evaluate_result["similar_strangers"]["verify"]["cllr"] < 1.5


def test_text_output_has_sections_for_hard_negatives_and_groups(cli, evaluate_command):
    text = cli.get_stdout(*evaluate_command)
    assert "Against similar-looking strangers" in text
    assert "Within the group late" in text
