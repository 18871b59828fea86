"""`reproduce`, with one epoch on synthetic families."""

import json
import re
import shutil
from pathlib import Path

import pytest

import kinbase

RESAMPLE_COUNT_CONSTANT = "kinbase.experiments.reproduction.runner.DEFAULT_RESAMPLE_COUNT"


@pytest.fixture(scope="module")
def result(synthetic_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reproduction")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("KINBASE_HOME", str(directory / "kinbase-home"))
        monkeypatch.setattr(RESAMPLE_COUNT_CONSTANT, 20)
        return kinbase.reproduce(
            train=synthetic_dataset.train,
            val=synthetic_dataset.val,
            model=synthetic_dataset.network,
            output=directory / "output",
            overrides={"epochs": 1, "validation.pairs": 200},
        )


def test_figure_1_has_three_curves(result):
    assert list(result["roc"]) == ["pretrained", "+classification", "+normalization"]
    assert Path(result["output"], "roc.png").exists()


def test_tables_have_rows_of_paper(result):
    assert [len(table["rows"]) for table in result["tables"]] == [3, 4, 4]


@pytest.mark.parametrize(
    "fragment", ["not arcface_r100_v1", "epochs=1", "not MXNet", "Table I is on validation"]
)
def test_departure_is_listed(result, fragment):
    assert fragment in " ".join(result["departures"])


@pytest.mark.parametrize(
    ("recipe_name", "is_normalized"), [("paper", True), ("paper-classification", False)]
)
def test_variants_differ_in_normalization(result, recipe_name, is_normalized):
    metadata = json.loads(Path(result["output"], recipe_name, "model.json").read_text())
    assert metadata["recipe"]["objective"]["normalize"] is is_normalized


def test_claims_are_paired_differences(result):
    expected = result["roc"]["+classification"]["auc"] - result["roc"]["pretrained"]["auc"]
    assert len(result["claims"]) == 8
    assert result["claims"][0]["difference"] == pytest.approx(expected)


def test_report_has_claims_and_training_curves(result):
    report = Path(result["output"], "report.html").read_text("utf-8")
    verdict_text = result["claims"][0]["sentence"].split("(")[0]
    assert verdict_text in report
    assert "Training: validation AUC" in report


def test_second_run_evaluates_test_lists_without_training(
    cli, synthetic_dataset, result, monkeypatch
):
    shutil.copytree(result["output"], "output")
    monkeypatch.setattr(RESAMPLE_COUNT_CONSTANT, 20)
    monkeypatch.setattr("kinbase.training.trainer.Trainer.train", None)
    stdout = cli.get_stdout(
        "reproduce",
        *("--train", synthetic_dataset.train, "--val", synthetic_dataset.val),
        *("--model", synthetic_dataset.network, "-o", "output"),
        *("--set", "epochs=1", "--set", "validation.pairs=200"),
        *("--test", synthetic_dataset.val, "--test-pairs", synthetic_dataset.pairs),
        *("--test-probes", synthetic_dataset.probes, "--test-gallery", synthetic_dataset.gallery),
    )
    assert re.search(r"Table I: .* on test", stdout)
    assert "Table I is on validation" not in stdout


def test_tables_mark_thresholds_from_validation_families(result):
    assert all("§" in row[0] for row in result["tables"][1]["rows"])
    assert any(note.startswith("Table I: § Optimistic") for note in result["notes"])
