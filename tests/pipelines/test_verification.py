"""What `verify` reports, depending on how the model is calibrated."""

import json
import shutil
from pathlib import Path

import pytest

from kinbase.errors import ArgumentError, NotCalibratedError
from kinbase.pipelines.messages import describe_likelihood_ratio

FAMILY_COUNT = 12  # of the synthetic validation set


@pytest.fixture
def relatives(synthetic_dataset):
    """The directories of a father and his child, with two photos each."""
    return synthetic_dataset.val / "F0021/MID1", synthetic_dataset.val / "F0021/MID3"


@pytest.fixture
def single_photos(relatives):
    return [min(directory.iterdir()) for directory in relatives]


@pytest.fixture
def verify_command(synthetic_dataset, relatives):
    return ("verify", *relatives, "--model", synthetic_dataset.model_directory)


def copy_model_without_cohort(model_directory, **metadata_changes):
    metadata_path = shutil.copytree(model_directory, Path("no-cohort")) / "model.json"
    metadata = json.loads(metadata_path.read_text())
    metadata_path.write_text(json.dumps({**metadata, "cohort_sha256": None, **metadata_changes}))
    return metadata_path.parent


@pytest.fixture
def pretrained_without_cohort(synthetic_dataset):
    return copy_model_without_cohort(synthetic_dataset.model_directory)


@pytest.fixture
def fine_tuned_without_cohort(synthetic_dataset):
    return copy_model_without_cohort(synthetic_dataset.model_directory, training_families=["F0001"])


@pytest.mark.parametrize(
    ("ratio", "expected"),
    [
        (3, "3.0 times as common among relatives as among similar-looking"),
        (0.25, "4.0 times as common among similar-looking strangers as"),
    ],
)
def test_ratio_description_names_likelier_class_first(ratio, expected):
    assert expected in describe_likelihood_ratio(ratio, max_ratio=500)


def test_likelihood_ratio_is_bounded_by_family_count(cli, verify_command):
    assert 1 / FAMILY_COUNT <= cli.get_json(*verify_command)["likelihood_ratio"] <= FAMILY_COUNT


def test_probability_follows_bayes_rule(cli, verify_command):
    result = cli.get_json(*verify_command, "--prior", 0.01)
    ratio = result["likelihood_ratio"]
    assert result["probability"] == pytest.approx(ratio / (ratio + 99))


def test_verdict_compares_score_with_threshold(cli, verify_command):
    result = cli.get_json(*verify_command)
    assert (result["verdict"] == "kin") == (result["score"] >= result["threshold"])


def test_text_output_states_meaning_prior_and_photo_counts(cli, verify_command):
    result = cli.get_json(*verify_command, "--prior", 0.01)
    text = cli.get_stdout(*verify_command, "--prior", 0.01)
    assert result["meaning"] in text
    assert "from a prior of 1%" in text
    assert "2 and 2 photos" in text


def test_uncalibrated_relation_gets_no_rate_or_ratio(cli, verify_command):
    result = cli.get_json(*verify_command, "--relation", "gfgd")
    assert result["false_negative_rate"] is None
    assert result["likelihood_ratio"] is None
    assert "too few gfgd pairs" in cli.get_stdout(*verify_command, "--relation", "gfgd")


def test_prior_above_one_is_rejected(cli, verify_command):
    message = cli.expect_error(ArgumentError, *verify_command, "--prior", 50)
    assert "--prior" in message
    assert "50" in message


def test_pretrained_model_without_cohort_states_single_photo_rate(
    cli, pretrained_without_cohort, single_photos
):
    result = cli.get_json("verify", *single_photos, "--model", pretrained_without_cohort)
    assert result["false_positive_rate"] == pytest.approx(0.2)


def test_pretrained_model_without_cohort_states_no_multi_photo_rate(
    cli, pretrained_without_cohort, relatives
):
    result = cli.get_json("verify", *relatives, "--model", pretrained_without_cohort)
    assert result["verdict"] in ("kin", "not kin")
    assert result["false_positive_rate"] is None


def test_pretrained_model_without_cohort_states_no_rate_for_relation(
    cli, pretrained_without_cohort, single_photos
):
    arguments = (*single_photos, "--model", pretrained_without_cohort, "--relation", "fs")
    result = cli.get_json("verify", *arguments)
    assert result["verdict"] in ("kin", "not kin")
    assert result["false_positive_rate"] is None


def test_fine_tuned_model_without_cohort_gives_advice_instead_of_verdict(
    cli, fine_tuned_without_cohort, relatives
):
    command = ("verify", *relatives, "--model", fine_tuned_without_cohort)
    assert cli.get_json(*command)["verdict"] is None
    assert "kinbase calibrate --model no-cohort" in cli.get_stdout(*command)


def test_calibrate_restores_likelihood_ratio_of_model_without_cohort(
    cli, synthetic_dataset, fine_tuned_without_cohort, relatives
):
    cli.get_json(
        *("calibrate", "--model", fine_tuned_without_cohort, "-o", "recalibrated"),
        *("--faces", synthetic_dataset.val, "--pairs", synthetic_dataset.pairs),
    )
    ratio = cli.get_json("verify", *relatives, "--model", "recalibrated")["likelihood_ratio"]
    assert 1 / FAMILY_COUNT <= ratio <= FAMILY_COUNT


def test_reference_with_too_few_people_is_rejected(cli, verify_command, relatives):
    message = cli.expect_error(ArgumentError, *verify_command, "--reference", relatives[0])
    assert "--reference must show more than 5 people" in message


def test_reference_needs_a_cohort(cli, synthetic_dataset, pretrained_without_cohort, relatives):
    options = ("--model", pretrained_without_cohort, "--reference", synthetic_dataset.val)
    message = cli.expect_error(NotCalibratedError, "verify", *relatives, *options)
    assert "kinbase calibrate" in message
