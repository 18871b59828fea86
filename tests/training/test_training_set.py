"""The layouts and lists that a recipe can train on."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import read_csv

import kinbase
from kinbase.errors import InsufficientDataError, TableError


@pytest.mark.parametrize("recipe", ["best", "fast"])
def test_flat_directory_with_pair_list_is_sufficient(
    synthetic_dataset, finetune, short_best_overrides, recipe
):
    root = synthetic_dataset.train
    Path("flat").mkdir()
    flat_names = {path: f"{index}.jpg" for index, path in enumerate(sorted(root.rglob("*.jpg")))}
    for path, flat_name in flat_names.items():
        shutil.copy(path, Path("flat", flat_name))
    kinbase.pairs(root, output="tree.csv", count=400, kin=True)
    lines = [
        f"{flat_names[root / row['p1']]},{flat_names[root / row['p2']]},{row['label']}\n"
        for row in read_csv("tree.csv")
    ]
    Path("flat.csv").write_text("".join(lines))

    overrides = short_best_overrides if recipe == "best" else None
    result = finetune(
        "model", overrides, recipe=recipe, train="flat", train_pairs="flat.csv", precision="fp32"
    )
    assert result["auc"] > result["auc_before"]


def test_unified_recipe_without_mid_csv_asks_for_pair_list(synthetic_dataset, finetune):
    shutil.copytree(synthetic_dataset.train, "train", ignore=shutil.ignore_patterns("mid.csv"))
    with pytest.raises(InsufficientDataError, match="`train_pairs`"):
        finetune("model", recipe="unified", train="train")


def test_unified_recipe_rejects_untyped_pair_list(synthetic_dataset, finetune):
    kinbase.pairs(synthetic_dataset.train, output="untyped.csv")
    with pytest.raises(InsufficientDataError, match="`ptype`"):
        finetune("model", {"objective.width": 16}, recipe="unified", train_pairs="untyped.csv")


def test_sphereface_trains_from_scratch_on_identity_directories(
    synthetic_dataset, finetune, monkeypatch
):
    monkeypatch.setattr("kinbase.pipelines.calibration._NUISANCE_FACE_COUNT", 1)  # for speed
    for member in sorted(synthetic_dataset.train.glob("F*/MID*"))[:4]:
        shutil.copytree(member, Path("people", f"{member.parent.name}-{member.name}"))
    pair_lines = synthetic_dataset.pairs.read_text().splitlines(keepends=True)
    Path("six-pairs.csv").write_text("".join(pair_lines[:7]))

    history = finetune(
        "model",
        {"epochs": 6, "schedule.warmup_steps": 2},
        recipe="sphereface",
        model="sphereface-20-untrained",
        train="people",
        val_pairs="six-pairs.csv",
    )["history"]
    assert history[-1]["loss"] < 0.8 * history[1]["loss"]
    assert json.loads(Path("model/model.json").read_text())["preprocessing"]["width"] == 96


def test_pair_list_with_unclear_label_column_is_rejected(synthetic_dataset, finetune):
    first_path, *_, last_path = sorted(synthetic_dataset.train.rglob("*.jpg"))
    paths = [path.relative_to(synthetic_dataset.train) for path in (first_path, last_path)]
    Path("unclear.csv").write_text("p1,p2,unrelated\n{0},{1},1\n{0},{0},0\n".format(*paths))
    with pytest.raises(TableError, match="`unrelated`"):
        finetune("model", train_pairs="unclear.csv")
