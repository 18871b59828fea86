"""The recipe `unified`, and the use of the fusion scorer that it trains."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import read_csv
from safetensors.torch import load_file

import kinbase
from kinbase.errors import ChecksumError
from kinbase.matching.scorers.fusion import CASCADE_RELATIONS, FusionScorer
from kinbase.training.data.training_set import TrainingSet
from kinbase.training.objectives.unified import UnifiedObjective

SHORT_OVERRIDES = {
    "objective.width": 16,
    "epochs": 2,
    "batch_size": 32,
    "sampler.pairs_per_epoch": 160,
}
parametrize_track = pytest.mark.parametrize(("track", "task"), [(1, "pairs"), (2, "triplets")])


@pytest.fixture(scope="module")
def finetune_unified(finetune):
    def run_unified_recipe(output, overrides=None, **options):
        return finetune(output, SHORT_OVERRIDES | (overrides or {}), recipe="unified", **options)

    return run_unified_recipe


@pytest.fixture(scope="module")
def unified_run(synthetic_dataset, finetune_unified, module_directory):
    directory = module_directory / "unified"
    finetune_unified(directory, val_triplets=synthetic_dataset.triplets, precision="fp32")
    metadata = json.loads((directory / "model.json").read_text())
    return SimpleNamespace(directory=directory, metadata=metadata)


@pytest.fixture
def scoring_options(synthetic_dataset):
    return {"faces": synthetic_dataset.val, "precision": "fp32"}


def test_model_is_written_in_current_format(unified_run):
    assert unified_run.metadata["format"] == 6


def test_lookup_tables_approximate_stored_fusion_networks(unified_run):
    tensors = load_file(unified_run.directory / "fusion.safetensors")
    training_set = TrainingSet([""] * 8, np.arange(8), np.arange(8))
    options = UnifiedObjective.Options(width=16, identities=False)
    objective = UnifiedObjective(training_set, 64, options)
    stored_tensors = load_file(unified_run.directory / "objective.safetensors")
    objective.load_state_dict(
        {name: stored_tensors[f"weights/{name}"] for name in objective.state_dict()}
    )

    def compute_exact_logits(relation_index, left, right):
        logits = objective.compute_logits(relation_index, torch.tensor(left), torch.tensor(right))
        return logits.detach().numpy()

    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(300, 64)).astype(np.float32)
    rows = rng.integers(300, size=(2000, 2))
    types = rng.choice([*CASCADE_RELATIONS, "gfgs", ""], 2000)
    scorer = FusionScorer({name: tensor.numpy() for name, tensor in tensors.items()})
    interpolated_scores = scorer.rows(embeddings, rows, types)
    scorer.compute_logits = compute_exact_logits
    exact_scores = scorer.rows(embeddings, rows, types)
    np.testing.assert_allclose(interpolated_scores, exact_scores, atol=0.01)
    assert exact_scores.std() > 0.1


@parametrize_track
def test_evaluation_reproduces_calibration_auc(
    synthetic_dataset, unified_run, scoring_options, track, task
):
    options = {"track": track, task: getattr(synthetic_dataset, task), **scoring_options}
    evaluation = kinbase.evaluate(model=unified_run.directory, **options)
    expected_auc = unified_run.metadata["calibration"][task]["auc"]
    assert evaluation["auc"] == pytest.approx(expected_auc, abs=3e-3)


@parametrize_track
def test_recalibrated_model_submits_the_evaluated_scores(
    synthetic_dataset, unified_run, scoring_options, track, task
):
    kinbase.calibrate(
        model=unified_run.directory,
        pairs=synthetic_dataset.pairs,
        output="recalibrated",
        **scoring_options,
    )
    options = {"track": track, task: getattr(synthetic_dataset, task), **scoring_options}
    kinbase.evaluate(model=unified_run.directory, scores="evaluated.csv", resamples=0, **options)
    kinbase.submit(model="recalibrated", scores="submitted.csv", **options)
    assert read_csv("submitted.csv") == read_csv("evaluated.csv")


@pytest.fixture
def scores_by_relation(unified_run, scoring_options):
    """The submitted scores of two members of F0021, listed under two relation types."""
    relations = ("fd", "bb")
    lines = [f"F0021/MID1,F0021/MID3,{relation}\n" for relation in relations]
    Path("members.csv").write_text("p1,p2,ptype\n" + "".join(lines))
    kinbase.submit(
        track=1,
        model=unified_run.directory,
        pairs="members.csv",
        scores="scores.csv",
        **scoring_options,
    )
    scores = [float(row["score"]) for row in read_csv("scores.csv")]
    return dict(zip(relations, scores, strict=True))


def test_score_depends_on_relation_type(scores_by_relation):
    assert scores_by_relation["fd"] != scores_by_relation["bb"]


def test_verify_agrees_with_submit(synthetic_dataset, unified_run, scores_by_relation):
    family = synthetic_dataset.val / "F0021"
    for relation, expected_score in scores_by_relation.items():
        result = kinbase.verify(
            family / "MID1",
            family / "MID3",
            model=unified_run.directory,
            relation=relation,
            precision="fp32",
        )
        assert result["score"] == pytest.approx(expected_score, abs=1e-5)


def test_truncated_scorer_file_is_rejected(unified_run):
    directory = shutil.copytree(unified_run.directory, Path("model"))
    (directory / "fusion.safetensors").write_bytes(b"")
    with pytest.raises(ChecksumError, match=r"fusion\.safetensors"):
        kinbase.export(directory, output="model.onnx")


def test_resumed_run_equals_uninterrupted_run(finetune_unified, snapshot_run):
    with snapshot_run(10, "resumed"):
        finetune_unified("uninterrupted", device="cpu")
    finetune_unified("resumed", device="cpu", resume=True)
    for name in ("network.onnx", "fusion.safetensors"):
        assert Path("resumed", name).read_bytes() == Path("uninterrupted", name).read_bytes()


@pytest.mark.parametrize(
    ("key", "value", "has_fusion_scorer"),
    [
        ("objective.fusion", "concatenation", True),
        ("objective.fusion", "none", False),
        ("objective.weighting", "none", True),
        ("sampler.name", "all-pairs", True),
        ("sampler.relations", ["fd"], True),
        ("tail", None, True),
    ],
)
def test_each_ablation_trains_a_different_model(
    finetune_unified, unified_run, key, value, has_fusion_scorer
):
    result = finetune_unified("ablation", {key: value, "fall_back": False}, precision="fp32")
    assert result["history"][-1]["loss"] != unified_run.metadata["history"][-1]["loss"]
    assert Path("ablation/fusion.safetensors").exists() == has_fusion_scorer
