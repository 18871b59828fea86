"""`--name` and `--input-scaling` apply to the model or file before them."""

from pathlib import Path

import numpy as np
import pytest
from helpers import write_csv

import kinbase
from kinbase.errors import ArgumentError

LIST_OPTIONS = ("--track", 1, "--pairs", "pairs.csv", "--resamples", 0)


@pytest.fixture(autouse=True)
def _write_systems():
    paths = [f"F{family}/MID{member}/x.jpg" for family in range(4) for member in (1, 2)]
    rows = [
        {"p1": paths[index], "p2": paths[(index + offset) % 8], "label": int(offset == 1)}
        for index in range(0, 8, 2)
        for offset in (1, 3)
    ]
    write_csv("pairs.csv", rows)
    rng = np.random.default_rng(0)
    for name in "ab":
        np.savez(f"{name}.npz", paths=paths, embeddings=rng.normal(size=(8, 16)))
        write_csv(f"{name}.csv", [{"score": score} for score in rng.random(8)])


@pytest.mark.parametrize(
    ("command", "expected_names"),
    [
        ("evaluate --predictions a.csv --name x --model a.npz --name y", "a.csv=x a.npz=y"),
        ("evaluate --predictions=a.csv -q --name=x --model a.npz --name y", "a.csv=x a.npz=y"),
        ("evaluate --name x --predictions a.csv --name y --model a.npz", "a.csv=x a.npz=y"),
        ("evaluate --model a.npz --predictions a.csv --name x --name y", "a.npz=x a.csv=y"),
        ("evaluate --predictions a.csv --name x --model a.npz", "a.csv=x a.npz=a.npz"),
        ("evaluate --model a.npz --model b.npz --name x", "a.npz=a.npz b.npz=x"),
        ("score --model a.npz --name x a.csv --name y", "a.npz=x a.csv=y"),
        ("score a.csv --name x --model a.npz --name y b.csv --name z", "a.csv=x a.npz=y b.csv=z"),
        ("score a.csv --name b.csv b.csv --name a.csv", "a.csv=b.csv b.csv=a.csv"),
    ],
)
def test_name_labels_its_own_entry(cli, command, expected_names):
    systems = cli.get_json(*command.split(), *LIST_OPTIONS)["models"]
    actual_names = {f"{Path(system['model']).name}={system['name']}" for system in systems}
    assert actual_names == set(expected_names.split())


@pytest.mark.parametrize(
    "command",
    [
        "evaluate --predictions a.csv --model a.npz --name x --name y",
        "evaluate --model a.npz --name x --name y --model b.npz",
        "evaluate --name x --model a.npz --model b.npz --name y",
    ],
)
def test_ambiguous_name_is_rejected(cli, command):
    assert "--name x" in cli.expect_error(ArgumentError, *command.split(), *LIST_OPTIONS)


def test_api_rejects_names_for_keywords_in_another_order():
    with pytest.raises(ArgumentError, match="`model` and then `predictions`"):
        kinbase.evaluate(
            track=1, pairs="pairs.csv", predictions="a.csv", model="a.npz", name=["x", "y"]
        )


def test_input_scaling_applies_to_the_model_before_it(cli, synthetic_dataset):
    command = ("evaluate", "--track", 1, "--pairs", synthetic_dataset.pairs, "--resamples", 0)
    command += ("--faces", synthetic_dataset.val)
    model = ("--model", synthetic_dataset.network)
    scaling = ("--input-scaling", "bgr,0,1")
    first, second = cli.get_json(*command, *model, *scaling, *model)["models"]
    assert first["auc"] == cli.get_json(*command, *model, *scaling)["auc"]
    assert first["auc"] != second["auc"]
