"""The model directories of 0.3.0 get the marks that their metadata allows."""

import json
import shutil
from pathlib import Path

import pytest
from stored.write_stored import COMPUTE_OPTIONS

import kinbase

INPUTS = {"faces": "val", "pairs": "pairs.csv", **COMPUTE_OPTIONS}


@pytest.fixture(autouse=True)
def release_030():
    shutil.unpack_archive(Path(__file__).parents[1] / "stored" / "93bc809.zip", ".")


def evaluate_model(model):
    return kinbase.evaluate(track=1, model=model, resamples=0, **INPUTS)


def test_validation_list_is_optimistic():
    assert {"epoch", "weights", "threshold"} <= set(evaluate_model("best")["optimistic"])


def test_fallback_is_marked():
    path = Path("best/model.json")
    content = json.loads(path.read_text()) | {"kept": {"network": 0, "traits": 0}}
    path.write_text(json.dumps(content))
    assert evaluate_model("best")["shortfalls"] == ["training fell back to the starting model"]


def test_recalibration_keeps_marks():
    kinbase.calibrate(model="best", output="copy", **INPUTS)
    original = evaluate_model("best")
    copy = evaluate_model("copy")
    assert copy["optimistic"] == original["optimistic"]
    assert copy["shortfalls"] == original["shortfalls"]


def test_ensemble_says_that_its_selection_list_is_unknown():
    assert any("did not record the list" in note for note in evaluate_model("ensemble")["notes"])
