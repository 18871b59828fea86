"""What training did not deliver, and what it selected on validation, is marked in every report."""

from pathlib import Path

import numpy as np
import pytest
from helpers import assert_latex_table_compiles, read_csv, write_csv

import kinbase
from kinbase.evaluation.reporting import plots
from kinbase.models.disclosure import list_shortfalls
from kinbase.training.recipe_loading import load_recipe

FALLBACK = "training fell back to the starting model"


@pytest.fixture(scope="module")
def fallback_result(finetune, module_directory):
    """A run whose learning rate destroys the network."""
    overrides = {"epochs": 1, "optimizer.rate": 1000, "traits": None, "correction": None}
    return finetune(module_directory / "diverged", overrides, recipe="best", precision="fp32")


@pytest.fixture(scope="module")
def trained_result(finetune, module_directory):
    overrides = {"epochs": 2, "shrink": False, "fall_back": False}
    return finetune(module_directory / "trained", overrides, recipe="best", precision="fp32")


@pytest.fixture(scope="module")
def validation_inputs(synthetic_dataset):
    return {"faces": synthetic_dataset.val, "pairs": synthetic_dataset.pairs, "precision": "fp32"}


@pytest.fixture
def evaluate(validation_inputs):
    def evaluate_on_validation(model, **options):
        return kinbase.evaluate(track=1, model=model, resamples=0, **validation_inputs | options)

    return evaluate_on_validation


@pytest.mark.parametrize(
    ("network_fraction", "traits_fraction", "scorer_name", "expected"),
    [
        (1, 1, "corrected", []),
        (0, 0, "cosine", [FALLBACK]),
        (0.6, 1, "corrected", ["only 60% of the change to the network was kept"]),
        (1, 0.2, "corrected", ["the traits were reduced to 20% of their weight"]),
        (1, 0, "cosine", ["the traits were dropped", "the score correction was dropped"]),
    ],
)
def test_shortfalls_of_best_recipe(network_fraction, traits_fraction, scorer_name, expected):
    recipe = load_recipe("best").model_dump()
    shortfalls = list_shortfalls(recipe, network_fraction, traits_fraction, scorer_name)
    assert list(map(str, shortfalls)) == expected


def test_recipe_without_traits_and_correction_does_not_miss_them():
    assert list_shortfalls(load_recipe("paper").model_dump(), 1, 0, "cosine") == []


def test_finetune_reports_fallback(fallback_result):
    assert fallback_result["shortfalls"] == [FALLBACK]


def test_evaluate_prints_fallback(cli, synthetic_dataset, fallback_result):
    stdout = cli.get_stdout(
        *("evaluate", "--track", 1, "--model", fallback_result["output"], "--resamples", 0),
        *("--faces", synthetic_dataset.val, "--pairs", synthetic_dataset.pairs),
    )
    assert "diverged ‡" in stdout
    assert FALLBACK in stdout


@pytest.mark.parametrize("suffix", ["csv", "md", "tex"])
def test_table_explains_fallback_and_optimism(synthetic_dataset, evaluate, fallback_result, suffix):
    evaluate([synthetic_dataset.network, fallback_result["output"]], table=f"table.{suffix}")
    text = Path(f"table.{suffix}").read_text("utf-8")
    assert text.count("fell back") == 1
    assert "Optimistic" in text


def test_csv_marks_only_affected_method(synthetic_dataset, evaluate, fallback_result):
    evaluate([synthetic_dataset.network, fallback_result["output"]], table="table.csv")
    marks = [(row["Optimistic"], row["Shortfalls"]) for row in read_csv("table.csv")]
    assert marks == [("threshold", "no"), ("weights; threshold", FALLBACK)]


def test_marked_latex_table_compiles(evaluate, fallback_result):
    evaluate(fallback_result["output"], name="a_b & 100%", pool=True, table="table.tex")
    assert_latex_table_compiles()


def test_report_explains_fallback(evaluate, fallback_result):
    evaluate(fallback_result["output"], report="report.html")
    assert FALLBACK in Path("report.html").read_text("utf-8")


def test_method_counts_seeds_that_fell_back(evaluate, fallback_result, trained_result):
    models = [trained_result["output"], fallback_result["output"]]
    [method] = evaluate(models, name=["mine", "mine"])["methods"]
    assert f"{FALLBACK} (1 of 2 seeds)" in method["shortfalls"]


def test_recalibrated_copy_keeps_shortfalls(evaluate, validation_inputs, fallback_result):
    result = kinbase.calibrate(model=fallback_result["output"], output="copy", **validation_inputs)
    assert result["shortfalls"] == evaluate("copy")["shortfalls"] == [FALLBACK]


def test_ensemble_has_marks_of_its_members(
    evaluate, validation_inputs, fallback_result, trained_result
):
    models = [fallback_result["output"], trained_result["output"]]
    kinbase.calibrate(model=models, output="ensemble", **validation_inputs)
    result = evaluate("ensemble")
    assert f"{FALLBACK} (in diverged)" in result["shortfalls"]
    assert {"epoch", "weights", "threshold"} <= set(result["optimistic"])


def test_finetune_and_evaluate_agree_on_what_is_optimistic(evaluate, trained_result):
    assert evaluate(trained_result["output"])["optimistic"] == trained_result["optimistic"]
    assert {"epoch", "threshold"} <= set(trained_result["optimistic"])


def test_epoch_is_optimistic_with_explicit_threshold(evaluate, trained_result):
    choices = evaluate(trained_result["output"], threshold=0.1)["optimistic"]
    assert "epoch" in choices
    assert "threshold" not in choices


def test_subset_of_validation_list_is_optimistic(synthetic_dataset, evaluate, trained_result):
    write_csv("subset.csv", read_csv(synthetic_dataset.pairs)[:60])
    result = evaluate(trained_result["output"], pairs="subset.csv")
    assert result["optimistic"] == trained_result["optimistic"]


def test_search_among_validation_families_is_optimistic(synthetic_dataset, trained_result):
    result = kinbase.evaluate(
        track=3,
        model=trained_result["output"],
        faces=synthetic_dataset.val,
        probes=synthetic_dataset.probes,
        gallery=synthetic_dataset.gallery,
        resamples=0,
        precision="fp32",
    )
    assert "epoch" in result["optimistic"]


@pytest.fixture(scope="module")
def held_out_inputs(module_directory):
    """A list of families that no model has seen."""
    from kinbase.experiments.synthetic_faces import generate_families

    landmarks = generate_families(module_directory / "raw-test", range(41, 45), photo_count=1)
    inputs = {"faces": module_directory / "test", "pairs": module_directory / "test.csv"}
    kinbase.align(landmarks.parent, inputs["faces"], landmarks=landmarks)
    kinbase.pairs(inputs["faces"], output=inputs["pairs"], count=40)
    return inputs


def test_other_families_are_not_optimistic(evaluate, trained_result, held_out_inputs):
    assert evaluate(trained_result["output"], **held_out_inputs)["optimistic"] == []


def test_recalibration_on_other_families_keeps_selection_list(
    evaluate, trained_result, held_out_inputs
):
    kinbase.calibrate(model=trained_result["output"], output="copy", **held_out_inputs)
    assert evaluate("copy")["optimistic"] == trained_result["optimistic"][:-1]
    assert evaluate("copy", **held_out_inputs)["optimistic"] == ["threshold"]


def test_further_training_keeps_earlier_selection_list(
    finetune, evaluate, trained_result, held_out_inputs
):
    validation = {"val": held_out_inputs["faces"], "val_pairs": held_out_inputs["pairs"]}
    finetune(
        "second", {"traits": None}, recipe="fast", model=trained_result["output"], **validation
    )
    assert "epoch" in evaluate("second")["optimistic"]


def test_training_plot_ends_at_reported_auc(evaluate, trained_result, monkeypatch):
    figures = {}

    def capture_plots(plot_list, *_):
        figures.update({plot.file_stem: plot.figure for plot in plot_list})

    monkeypatch.setattr(plots, "write_plots", capture_plots)
    evaluate(trained_result["output"], plots="plots")
    points = np.concatenate([line.get_xydata() for line in figures["training-auc"].axes[0].lines])
    assert points[points[:, 0].argmax(), 1] == pytest.approx(trained_result["auc"], abs=1e-6)


def test_short_run_of_best_reaches_its_learning_rate(trained_result):
    rows = read_csv(Path(trained_result["output"], "training.csv"))
    assert max(float(row["rate"] or 0) for row in rows) == pytest.approx(0.01)


def test_export_keeps_marks(evaluate, fallback_result):
    kinbase.export(fallback_result["output"], output="export.onnx")
    result = evaluate("export.onnx")
    assert result["shortfalls"] == [FALLBACK]
    assert "weights" in result["optimistic"]
