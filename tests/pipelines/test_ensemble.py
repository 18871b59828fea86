"""Ensembles, which `calibrate` builds from several models."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import assert_same_direction, export_onnx, l2_normalize, load_crops, read_csv, to_nchw
from torch import nn

import kinbase
from kinbase.errors import ArgumentError, LeakageError
from kinbase.matching.scorers.cohort_normalized import CohortNormalizedScorer
from kinbase.models.loading import load_model
from kinbase.models.storage import ModelArtifacts, write_model_directory

FP32_OPTIONS = {"precision": "fp32", "cache": False}


def calibrate_in_fp32(dataset, model, output_directory, **options):
    kinbase.calibrate(
        model=model,
        faces=dataset.val,
        pairs=dataset.pairs,
        output=output_directory,
        **FP32_OPTIONS,
        **options,
    )
    return output_directory


def concatenate_member_embeddings(photos, members):
    results = [kinbase.embed(photos, model=member, precision="fp32") for member in members]
    return np.hstack([l2_normalize(result.embeddings) for result in results])


@pytest.fixture(scope="module")
def normalized_member(synthetic_dataset, fine_tuned_model, tmp_path_factory):
    """A fine-tuned model with cohort score normalisation."""
    model = load_model(fine_tuned_model)
    result = kinbase.embed(synthetic_dataset.train, model=fine_tuned_model, **FP32_OPTIONS)
    scorer = CohortNormalizedScorer([0.5 * l2_normalize(result.embeddings[:30])])
    artifacts = ModelArtifacts(scorer, model.calibrator, model.identity_space, model.training_faces)
    model_directory = tmp_path_factory.mktemp("normalized_member")
    write_model_directory(model_directory, model.backbone.graph, model.metadata, artifacts)
    return model_directory


@pytest.fixture(scope="module")
def narrow_member(synthetic_dataset, tmp_path_factory):
    """A calibrated model that takes 96×112 BGR crops."""
    directory = tmp_path_factory.mktemp("narrow_member")
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 2, 16, 16), nn.Flatten())
    network_path = export_onnx(network, directory / "narrow.onnx", size=(112, 96))
    return calibrate_in_fp32(
        synthetic_dataset, network_path, directory / "model", input_scaling="bgr,128,64"
    )


@pytest.fixture(scope="module")
def members(normalized_member, narrow_member):
    return [normalized_member, narrow_member]


@pytest.fixture(scope="module")
def ensemble(synthetic_dataset, members, tmp_path_factory):
    """An ensemble of copies of `members`. The copies are deleted: it must not depend on them."""
    directory = tmp_path_factory.mktemp("ensemble")
    copies = [shutil.copytree(member, directory / member.name) for member in members]
    model_directory = calibrate_in_fp32(synthetic_dataset, copies, directory / "ensemble")
    for copy in copies:
        shutil.rmtree(copy)
    return model_directory


@pytest.fixture
def ensemble_arguments(ensemble):
    return ("--model", ensemble, "--precision", "fp32")


@pytest.fixture
def validation_arguments(synthetic_dataset):
    return ("--faces", synthetic_dataset.val, "--pairs", synthetic_dataset.pairs)


@pytest.fixture
def score_test_pairs(cli, synthetic_dataset):
    """A function that returns a model's scores on one list of pairs."""
    cli.get_json("pairs", synthetic_dataset.train, "--count", 50, "-o", "test.csv")

    def score_test_pairs(model, *flags):
        cli.get_json(
            *("submit", "--track", 1, "--model", model, "--precision", "fp32", *flags),
            *("--faces", synthetic_dataset.train, "--pairs", "test.csv", "--scores", "scores.csv"),
        )
        return np.array([float(row["score"]) for row in read_csv("scores.csv")])

    return score_test_pairs


def test_ensemble_score_is_mean_of_member_scores(members, ensemble, score_test_pairs):
    expected = np.mean([score_test_pairs(member) for member in members], axis=0)
    np.testing.assert_allclose(score_test_pairs(ensemble, "--no-cache"), expected, atol=1e-4)


def test_ensemble_reads_cached_member_embeddings(members, ensemble, score_test_pairs, monkeypatch):
    expected = np.mean([score_test_pairs(member) for member in members], axis=0)
    monkeypatch.setattr("kinbase.embedding.encoder.CropEncoder.load", None)
    np.testing.assert_allclose(score_test_pairs(ensemble), expected, atol=1e-4)


def test_verify_combines_member_embeddings(synthetic_dataset, members, ensemble):
    people = [synthetic_dataset.val / "F0021/MID1", synthetic_dataset.val / "F0021/MID3"]
    member_scores = [
        kinbase.verify(*people, model=member, precision="fp32")["score"] for member in members
    ]
    father, child = (concatenate_member_embeddings(person, members) for person in people)
    calibrator = load_model(ensemble).calibrator
    adjusted_score = calibrator.scorer.two_people(father, child)

    result = kinbase.verify(*people, model=ensemble, **FP32_OPTIONS)
    hypothesis_test = calibrator.build_test(photo_counts=result["independent_photos"])
    expected_ratio = hypothesis_test.compute_likelihood_ratios(adjusted_score)
    assert result["score"] == pytest.approx(np.mean(member_scores), abs=1e-4)
    assert result["adjusted_score"] == pytest.approx(adjusted_score, abs=1e-4)
    assert result["likelihood_ratio"] == pytest.approx(expected_ratio, rel=1e-3)


def test_search_accepts_ensemble(cli, synthetic_dataset, ensemble_arguments):
    probe = synthetic_dataset.val / "F0021/MID1"
    result = cli.get_json("search", probe, synthetic_dataset.val, *ensemble_arguments)
    assert result["matches"][0]["path"].startswith("F0021")


def test_pooled_evaluation_accepts_ensemble(cli, ensemble_arguments, validation_arguments):
    arguments = (*ensemble_arguments, *validation_arguments, "--pool", "--resamples", 0)
    assert cli.get_json("evaluate", "--track", 1, *arguments)["auc"] > 0.6


def test_recalibrated_ensemble_exports_concatenated_embeddings(
    cli, synthetic_dataset, members, ensemble_arguments, validation_arguments
):
    arguments = (*ensemble_arguments, *validation_arguments, "--fpr", 0.1)
    cli.get_json("calibrate", *arguments, "-o", "recalibrated")
    cli.get_json("export", "recalibrated", "-o", "ensemble.onnx")
    crops = load_crops(synthetic_dataset.val, 8)
    session = onnxruntime.InferenceSession("ensemble.onnx")
    [embeddings] = session.run(None, {"crops": to_nchw(crops)})
    assert_same_direction(embeddings, concatenate_member_embeddings(crops, members))


def test_finetune_accepts_ensemble(cli, synthetic_dataset, ensemble_arguments):
    result = cli.get_json(
        *("finetune", *ensemble_arguments, "--recipe", "fast", "-o", "fine-tuned"),
        *("--train", synthetic_dataset.train, "--val", synthetic_dataset.val),
        *("--val-pairs", synthetic_dataset.pairs),
    )
    assert result["auc"] > 0.6


def test_ensemble_rejects_training_families_of_member(cli, synthetic_dataset, ensemble_arguments):
    cli.get_json("pairs", synthetic_dataset.train, "-o", "training.csv")
    message = cli.expect_error(
        LeakageError,
        *("evaluate", "--track", 1, *ensemble_arguments),
        *("--faces", synthetic_dataset.train, "--pairs", "training.csv"),
    )
    assert "training.csv" in message


def test_duplicate_member_is_rejected(cli, normalized_member, validation_arguments):
    model_arguments = ("--model", normalized_member, "--model", normalized_member)
    message = cli.expect_error(
        ArgumentError, "calibrate", *model_arguments, *validation_arguments, "-o", "ensemble"
    )
    assert normalized_member.name in message
    assert not Path("ensemble").exists()
