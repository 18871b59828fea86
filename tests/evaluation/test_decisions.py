"""Which threshold classifies the rows, and how the result discloses its origin."""

import pytest
from helpers import read_csv

import kinbase


@pytest.fixture
def evaluate_command():
    return ("evaluate", "--track", 1, "--resamples", 50)


@pytest.fixture
def other_val_pairs(synthetic_dataset):
    """Options for a second list of the families that the model was calibrated on."""
    kinbase.pairs(synthetic_dataset.val, output="other-pairs.csv", count=100)
    return ("--faces", synthetic_dataset.val, "--pairs", "other-pairs.csv")


def test_uncalibrated_model_gets_threshold_fitted_on_scored_rows(
    cli, synthetic_dataset, evaluate_command, other_val_pairs
):
    model = ("--model", synthetic_dataset.network)
    assert cli.get_json(*evaluate_command, *model, *other_val_pairs)["threshold_fitted_here"]


def test_calibration_on_scored_rows_is_disclosed(cli, synthetic_dataset, evaluate_command):
    model = ("--model", synthetic_dataset.model_directory)
    pairs = ("--faces", synthetic_dataset.val, "--pairs", synthetic_dataset.pairs)
    assert "fitted on the rows being scored" in cli.get_stdout(*evaluate_command, *model, *pairs)


def test_calibration_on_same_families_is_disclosed(
    cli, synthetic_dataset, evaluate_command, other_val_pairs
):
    model = ("--model", synthetic_dataset.model_directory)
    assert "these same families" in cli.get_stdout(*evaluate_command, *model, *other_val_pairs)


def test_calibration_on_other_families_needs_no_disclosure(
    cli, synthetic_dataset, evaluate_command
):
    kinbase.pairs(synthetic_dataset.train, output="held-out.csv", count=100)
    model = ("--model", synthetic_dataset.model_directory)
    pairs = ("--faces", synthetic_dataset.train, "--pairs", "held-out.csv")
    assert "was fitted on" not in cli.get_stdout(*evaluate_command, *model, *pairs)


@pytest.fixture
def two_fold_result(cli, write_lines):
    """The result on a KinFaceW list whose folds are separable, at the thresholds 0.3 and 0.7."""
    write_lines(
        "pairs.csv",
        "fold,label,p1,p2",
        "1,0,father-son/fs_000_1.jpg,father-son/fs_000_2.jpg",
        "1,1,father-son/fs_001_1.jpg,father-son/fs_001_2.jpg",
        "2,0,father-son/fs_002_1.jpg,father-son/fs_002_2.jpg",
        "2,1,father-son/fs_003_1.jpg,father-son/fs_003_2.jpg",
    )
    write_lines("scores.csv", 0.2, 0.4, 0.6, 0.8)
    return cli.get_json("score", "scores.csv", "--track", 1, "--pairs", "pairs.csv")


def test_each_fold_is_classified_by_threshold_of_other_folds(two_fold_result):
    assert [fold["accuracy"] for fold in two_fold_result["by_fold"].values()] == [0.5, 0.5]
    assert not two_fold_result["threshold_fitted_here"]


def test_result_includes_dataset_caveat(two_fold_result):
    assert any("cut from one photo" in note for note in two_fold_result["notes"])


def test_threshold_may_exceed_1_for_external_scores(cli, synthetic_dataset, write_lines):
    logits = [20 * int(row["label"]) - 0.5 for row in read_csv(synthetic_dataset.pairs)]
    write_lines("logits.csv", "score", *logits)
    options = ("--track", 1, "--pairs", synthetic_dataset.pairs, "--threshold", 7)
    assert cli.get_json("score", "logits.csv", *options)["accuracy"] == 1
