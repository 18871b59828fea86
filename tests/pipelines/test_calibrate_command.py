"""The thresholds that `calibrate` fits, against independently computed scores."""

from pathlib import Path

import numpy as np
import pytest
from helpers import read_csv
from reference_embeddings import compute_reference_cosines, compute_reference_embeddings

from kinbase.errors import ArgumentError, InsufficientDataError, OutputConflictError


@pytest.fixture
def calibrate_command(synthetic_dataset):
    model = ("--model", synthetic_dataset.network, "--precision", "fp32")
    return ("calibrate", *model, "--faces", synthetic_dataset.val, "-o", "calibrated")


@pytest.mark.parametrize(
    ("options", "label", "expected_rate"),
    [
        pytest.param((), "0", 0.2, id="default FPR"),
        pytest.param(("--tpr", 0.75), "1", 0.75, id="TPR"),
    ],
)
def test_threshold_meets_target_rate(
    cli, synthetic_dataset, calibrate_command, options, label, expected_rate
):
    result = cli.get_json(*calibrate_command, "--pairs", synthetic_dataset.pairs, *options)
    embeddings = compute_reference_embeddings(synthetic_dataset.network, synthetic_dataset.val)
    rows = [row for row in read_csv(synthetic_dataset.pairs) if row["label"] == label]
    scores = compute_reference_cosines(embeddings, rows)
    assert np.mean(scores >= result["pairs"]["threshold"]) == expected_rate


def test_existing_model_is_replaced_only_with_force(cli, synthetic_dataset, calibrate_command):
    command = (*calibrate_command, "--pairs", synthetic_dataset.pairs)
    cli.get_json(*command)
    assert "--force" in cli.expect_error(OutputConflictError, *command)
    assert "best accuracy" in cli.get_stdout(*command, "--force", "--best-accuracy")


def test_two_target_rates_are_rejected(cli, synthetic_dataset, calibrate_command):
    command = (*calibrate_command, "--pairs", synthetic_dataset.pairs)
    message = cli.expect_error(ArgumentError, *command, "--tpr", 0.5, "--fpr", 0.1)
    assert "--tpr" in message
    assert "--fpr" in message


def test_list_without_non_kin_is_rejected(cli, synthetic_dataset, calibrate_command):
    Path("kin.csv").write_text(synthetic_dataset.pairs.read_text().replace(",0\n", ",1\n"))
    command = (*calibrate_command, "--pairs", "kin.csv")
    assert "kin.csv" in cli.expect_error(InsufficientDataError, *command)
