"""Several systems on the same rows: labels, seeds and paired differences."""

from pathlib import Path

import numpy as np
import pytest

import kinbase
from kinbase.errors import ArgumentError, OutputConflictError
from kinbase.evaluation.comparison import resolve_labels


def test_default_labels_are_shortest_unique_suffixes():
    sources = ["runs/a/model", "runs/b/model", "weights/net.onnx", "weights/net.onnx"]
    assert resolve_labels(sources, []) == ["a/model", "b/model", "net.onnx", "net.onnx (2)"]


@pytest.fixture(scope="module")
def three_model_result(synthetic_dataset, tmp_path_factory):
    """A calibrated model, the network that it was made from, and one with swapped channels."""
    bgr_model = tmp_path_factory.mktemp("models") / "bgr"
    options = {"faces": synthetic_dataset.val, "pairs": synthetic_dataset.pairs, "cache": False}
    kinbase.calibrate(
        model=synthetic_dataset.network, input_scaling="bgr,0,1", output=bgr_model, **options
    )
    models = [synthetic_dataset.model_directory, synthetic_dataset.network, bgr_model]
    return kinbase.evaluate(track=1, model=models, resamples=50, **options)


def test_equal_models_have_zero_width_difference_interval(three_model_result):
    equal_difference, _ = three_model_result["differences"]
    assert equal_difference["intervals"]["auc"] == [0, 0]


def test_paired_difference_is_from_first_model(three_model_result):
    baseline, _, bgr_model = three_model_result["models"]
    _, difference = three_model_result["differences"]
    low, high = difference["intervals"]["auc"]
    assert difference["auc"] == pytest.approx(bgr_model["auc"] - baseline["auc"])
    assert low < difference["auc"] < high


def test_paired_difference_is_printed(cli, synthetic_dataset, pair_options):
    models = ("--model", synthetic_dataset.model_directory, "--model", synthetic_dataset.network)
    stdout = cli.get_stdout("evaluate", *pair_options, "--faces", synthetic_dataset.val, *models)
    assert "Paired difference" in stdout


@pytest.fixture
def three_seed_result(cli, pair_options, scores_by_file):
    """A baseline, and a method with three seeds."""
    names = ("--name", "base", *("--name", "mine") * 3)
    return cli.get_json("score", *list(scores_by_file)[:4], *pair_options, *names)


def test_systems_with_one_name_are_averaged_as_seeds(three_seed_result):
    seed_aucs = [system["auc"] for system in three_seed_result["models"][1:]]
    method = three_seed_result["methods"][1]
    assert (method["name"], method["seeds"]) == ("mine", 3)
    assert method["auc"] == pytest.approx(np.mean(seed_aucs))
    assert method["sd"]["auc"] == pytest.approx(np.std(seed_aucs, ddof=1))


def test_method_difference_uses_mean_over_seeds(three_seed_result):
    baseline_auc, *seed_aucs = (system["auc"] for system in three_seed_result["models"])
    difference = three_seed_result["methods"][1]["difference"]
    low, high = difference["intervals"]["auc"]
    assert difference["auc"] == pytest.approx(np.mean(seed_aucs) - baseline_auc)
    assert low < difference["auc"] < high


def test_name_count_must_equal_system_count(cli, pair_options, scores_by_file):
    command = ("score", *list(scores_by_file)[:2], *pair_options, "--name", "one")
    message = cli.expect_error(ArgumentError, *command)
    assert "--name" in message
    assert "2" in message


@pytest.mark.parametrize(
    ("command", "expected_first_name"),
    [
        (("score", "saved.csv"), "saved.csv"),
        (("evaluate", "--predictions", "saved.csv"), "small.onnx"),
    ],
)
def test_model_equals_its_saved_scores(
    cli, synthetic_dataset, pair_options, command, expected_first_name
):
    model = ("--model", synthetic_dataset.network, "--faces", synthetic_dataset.val)
    cli.get_json("evaluate", *pair_options, *model, "--scores", "saved.csv")
    first_method, second_method = cli.get_json(*command, *pair_options, *model)["methods"]
    assert first_method["name"] == expected_first_name
    assert second_method["difference"]["intervals"]["auc"] == pytest.approx([0, 0])


def test_model_requires_faces(cli, synthetic_dataset, pair_options, scores_by_file):
    command = ("score", "run0/scores.csv", *pair_options, "--model", synthetic_dataset.network)
    assert "--faces" in cli.expect_error(ArgumentError, *command)


def test_table_cannot_overwrite_scores_file(cli, pair_options, scores_by_file):
    command = ("score", "run0/scores.csv", *pair_options, "--table", "run0/scores.csv")
    assert "run0/scores.csv" in cli.expect_error(OutputConflictError, *command)


def test_ten_methods_fit_terminal_width(cli, pair_options, scores_by_file):
    lines = cli.get_stdout("score", *scores_by_file, *pair_options).splitlines()
    assert max(len(line) for line in lines) <= 120
    assert [line.split()[0] for line in lines[2:12]] == list(scores_by_file)


def test_note_shared_by_all_methods_is_printed_once(cli, pair_options, scores_by_file):
    lines = cli.get_stdout("score", *scores_by_file, *pair_options).splitlines()
    assert sum("optimistic" in line for line in lines) == 1


def test_ten_methods_get_report_and_plots(cli, pair_options, scores_by_file):
    outputs = ("--report", "report.html", "--plots", "plots")
    cli.get_stdout("score", *scores_by_file, *pair_options, *outputs)
    assert Path("plots/roc.png").exists()
    assert "run9/scores.csv" in Path("report.html").read_text("utf-8")
