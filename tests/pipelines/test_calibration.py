"""The cohort and the nuisance projection that `calibrate` stores."""

import numpy as np
import pytest
from helpers import l2_normalize
from safetensors.numpy import load_file

import kinbase
from kinbase.matching.scorers.cohort_centered import CohortCenteredScorer
from kinbase.models.loading import load_model


@pytest.fixture(scope="module")
def cohort_arrays(synthetic_dataset, fine_tuned_model, tmp_path_factory):
    """The stored cohorts of a fine-tuned model, and after one and two further calibrations."""
    model_directories = [fine_tuned_model]
    for _ in range(2):
        output_directory = tmp_path_factory.mktemp("recalibrated")
        kinbase.calibrate(
            model=model_directories[-1],
            faces=synthetic_dataset.val,
            pairs=synthetic_dataset.pairs,
            output=output_directory,
            cache=False,
        )
        model_directories.append(output_directory)
    return [load_file(directory / "cohort.safetensors") for directory in model_directories]


def test_recalibration_keeps_training_centroids(cohort_arrays):
    fine_tuned, _, calibrated_twice = (arrays["centres/training"] for arrays in cohort_arrays)
    assert fine_tuned.size > 0
    np.testing.assert_array_equal(calibrated_twice, fine_tuned)


def test_recalibration_replaces_calibration_centroids(cohort_arrays):
    fine_tuned, calibrated_once, calibrated_twice = (
        arrays["centres/calibration"] for arrays in cohort_arrays
    )
    assert len(fine_tuned) == 0
    assert len(calibrated_twice) == len(calibrated_once) > 0


@pytest.fixture(scope="module")
def sface_model(synthetic_dataset, sface, tmp_path_factory):
    """The directory of SFace, calibrated on the synthetic faces."""
    output_directory = tmp_path_factory.mktemp("sface")
    kinbase.calibrate(
        model=sface,
        faces=synthetic_dataset.val,
        pairs=synthetic_dataset.pairs,
        output=output_directory,
        cache=False,
    )
    return output_directory


def test_nuisance_projection_reduces_similarity_of_grayscale_negatives(
    synthetic_dataset, sface_model
):
    calibrator = load_model(sface_model).calibrator
    color_crops = kinbase.crop(synthetic_dataset.train).crops[::2]
    gray_crops = color_crops.mean(3, keepdims=True).repeat(3, 3).astype(np.uint8)
    color_embeddings = kinbase.embed(color_crops, model=sface_model, aligned=True).embeddings
    gray_embeddings = kinbase.embed(gray_crops, model=sface_model, aligned=True).embeddings
    family_labels = np.arange(48) // 4
    is_negative = family_labels[:, None] != family_labels

    def compute_mean_negative_score(scorer, embeddings):
        features = scorer.features(embeddings)
        return scorer.search(features, features)[is_negative].mean()

    def compute_grayscale_bias(scorer):
        gray_score = compute_mean_negative_score(scorer, gray_embeddings)
        return gray_score - compute_mean_negative_score(scorer, color_embeddings)

    validation_faces = kinbase.embed(synthetic_dataset.val, model=sface_model, aligned=True)
    centroids = l2_normalize(validation_faces.embeddings).mean(0, keepdims=True)
    unprojected_bias = compute_grayscale_bias(CohortCenteredScorer(centroids))
    assert abs(compute_grayscale_bias(calibrator.scorer)) < unprojected_bias / 2


def test_masked_face_gets_score_and_reason_without_verdict(synthetic_dataset, sface_model):
    first_crop, second_crop = kinbase.crop(synthetic_dataset.train / "F0001").crops[[0, -1]]
    masked_crop = first_crop.copy()
    masked_crop[62:, 18:94] = (215, 225, 235)
    model = kinbase.load(sface_model, aligned=True)
    assert model.verify(first_crop, second_crop)["verdict"] is not None
    result = model.verify(masked_crop, second_crop)
    assert -1 < result["score"] < 1
    assert (result["verdict"], result["likelihood_ratio"]) == (None, None)
    assert "covered" in result["note"]
