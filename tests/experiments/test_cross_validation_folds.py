"""The separation of training, calibration and test families in cross-validation."""

import json
import shutil
import statistics
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import read_csv
from sklearn.metrics import roc_auc_score

import kinbase
from kinbase.errors import LeakageError

OVERRIDES = {"objective.width": 16, "epochs": 1, "batch_size": 32, "sampler.pairs_per_epoch": 160}


@pytest.fixture(scope="module", params=["unified", "unified-restricted"])
def five_fold_run(request, synthetic_dataset, tmp_path_factory):
    recipe = request.param
    directory = tmp_path_factory.mktemp(recipe)
    pair_list = directory / "folds.csv"
    kinbase.pairs(synthetic_dataset.train, output=pair_list, count=200, kin=True, folds=5)
    options = {
        "faces": synthetic_dataset.train,
        "pairs": pair_list,
        "model": synthetic_dataset.network,
        "recipe": recipe,
        "restricted": recipe == "unified-restricted",
        "overrides": OVERRIDES,
        "resamples": 20,
        "output": directory / "output",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KINBASE_HOME", str(directory / "kinbase-home"))
        result = kinbase.crossval(**options)
    return SimpleNamespace(options=options, result=result)


def test_auc_is_mean_over_folds(five_fold_run):
    fold_aucs = [fold["auc"] for fold in five_fold_run.result["by_fold"].values()]
    assert five_fold_run.result["auc"] == pytest.approx(np.mean(fold_aucs))


def test_deviation_over_folds_is_sample_standard_deviation(five_fold_run):
    fold_aucs = [fold["auc"] for fold in five_fold_run.result["by_fold"].values()]
    assert five_fold_run.result["auc_std"] == pytest.approx(statistics.stdev(fold_aucs))


def test_test_fold_is_not_optimistic(five_fold_run):
    assert not any(fold["optimistic"] for fold in five_fold_run.result["by_fold"].values())


def test_training_calibration_and_test_families_partition_the_dataset(five_fold_run):
    rows = read_csv(five_fold_run.options["pairs"])
    for fold in "12345":
        metadata_path = five_fold_run.options["output"] / f"fold-{fold}" / "model.json"
        metadata = json.loads(metadata_path.read_text())
        families = [
            *metadata["training_families"],
            *metadata["calibration"]["pairs"]["families"],
            *{row["p1"].split("/")[0] for row in rows if row["fold"] == fold},
        ]
        assert sorted(families) == [f"F{family_id:04}" for family_id in range(1, 13)]


def test_second_run_gives_same_result(five_fold_run):
    assert kinbase.crossval(**five_fold_run.options) == five_fold_run.result


def test_family_in_two_folds_is_rejected(five_fold_run):
    content = five_fold_run.options["pairs"].read_text()
    Path("overlapping.csv").write_text(content.replace(",5\n", ",4\n", 1))
    with pytest.raises(LeakageError, match=r"overlapping\.csv.*two folds"):
        kinbase.crossval(**five_fold_run.options | {"pairs": "overlapping.csv"})


@pytest.fixture(scope="module")
def tskinface_run(synthetic_dataset, tmp_path_factory):
    """The standard protocol on 22 synthetic families, named as in TSKinFace's download."""
    directory = tmp_path_factory.mktemp("tskinface")
    families = sorted([*synthetic_dataset.train.glob("F*"), *synthetic_dataset.val.glob("F*")])
    for index, family in enumerate(families[:22]):
        kind = ("FMD", "FMS")[index % 2]
        crops = directory / "data/TSKinFace_cropped" / kind
        crops.mkdir(parents=True, exist_ok=True)
        for member, role in zip(sorted(family.glob("MID*")), kind, strict=False):
            shutil.copy(min(member.iterdir()), crops / f"{kind}-{1 + index // 2}-{role}.jpg")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KINBASE_HOME", str(directory / "kinbase-home"))
        result = kinbase.crossval(
            faces=directory / "data",
            model=synthetic_dataset.network,
            recipe="fast",
            output=directory / "output",
            table=directory / "table.md",
            scores=directory / "scores.csv",
            resamples=50,
        )
    return SimpleNamespace(directory=directory, result=result)


def test_scores_give_the_mean_auc_of_the_folds(tskinface_run):
    rows = read_csv(tskinface_run.directory / "scores.csv")
    aucs = [
        roc_auc_score(*np.array([(row["label"], row["score"]) for row in fold_rows], float).T)
        for fold_rows in ([row for row in rows if row["fold"] == fold] for fold in "12345")
    ]
    assert tskinface_run.result["auc"] == pytest.approx(np.mean(aucs))


def test_standard_protocol_reports_a_color_histogram(tskinface_run):
    assert "colour histogram" in (tskinface_run.directory / "table.md").read_text("utf-8")
    low, high = tskinface_run.result["color_histogram"]["intervals"]["auc"]
    assert low <= tskinface_run.result["color_histogram"]["auc"] <= high
