"""No option is silently dropped or misapplied."""

import shutil

import pytest

import kinbase
from kinbase.errors import ArgumentError, InputScalingError, ModelError


@pytest.fixture
def evaluate_command(synthetic_dataset):
    return (
        *("evaluate", "--track", 1, "--model", synthetic_dataset.model_directory),
        *("--faces", synthetic_dataset.val, "--pairs", synthetic_dataset.pairs),
    )


@pytest.fixture
def verify_command(synthetic_dataset):
    person_a = synthetic_dataset.val / "F0021/MID1"
    person_b = synthetic_dataset.val / "F0022/MID1"
    return ("verify", person_a, person_b, "--model", synthetic_dataset.network)


@pytest.mark.parametrize("flags", ["--model a --model b", "-o a --output=b", "--aligned --raw"])
def test_repeated_single_valued_option_is_usage_error(cli, flags):
    result = cli.run("submit", *flags.split())
    assert result.exit_code == 2
    assert "more than once" in result.stderr


def test_input_scaling_is_rejected_for_network_with_builtin_scaling(cli, verify_command):
    scaling = ("--input-scaling", "rgb,127.5,127.5")
    assert "--input-scaling" in cli.expect_error(InputScalingError, *verify_command, *scaling)


def test_channel_order_is_accepted_for_network_with_builtin_scaling(cli, verify_command):
    assert cli.get_json(*verify_command, "--input-scaling", "bgr,0,1")["score"] < 0.9


def test_output_mentions_no_intervals_without_resamples(cli, evaluate_command):
    assert "intervals" not in cli.get_stdout(*evaluate_command, "--resamples", 0)


def test_report_must_have_html_suffix(cli, evaluate_command):
    message = cli.expect_error(ArgumentError, *evaluate_command, "--report", "report.tex")
    assert "report.tex" in message
    assert ".html" in message


def test_pair_list_is_rejected_as_model(cli, synthetic_dataset, evaluate_command):
    message = cli.expect_error(ModelError, *evaluate_command, "--model", synthetic_dataset.pairs)
    assert "pairs.csv" in message
    assert "model directory" in message


def test_embeddings_with_onnx_suffix_are_rejected_as_model(
    cli, synthetic_dataset, evaluate_command
):
    kinbase.embed(synthetic_dataset.val, model=synthetic_dataset.network, output="embeddings.npz")
    shutil.copy("embeddings.npz", "embeddings.onnx")
    message = cli.expect_error(ModelError, *evaluate_command, "--model", "embeddings.onnx")
    assert "embeddings.onnx" in message
    assert "model directory" in message
