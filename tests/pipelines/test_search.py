"""The likelihood ratios that `search` reports."""

import pytest

GALLERY_SIZE = 96


@pytest.fixture
def probe(synthetic_dataset):
    return synthetic_dataset.val / "F0021/MID1"


@pytest.fixture
def search_command(synthetic_dataset, probe):
    model = synthetic_dataset.model_directory
    return ("search", probe, synthetic_dataset.val, "--model", model, "--top", GALLERY_SIZE)


def test_search_ranks_by_likelihood_ratio(cli, search_command):
    matches = cli.get_json(*search_command)["matches"]
    ratios = [match["likelihood_ratio"] for match in matches]
    false_match_counts = [match["expected_strangers"] for match in matches]
    assert ratios == sorted(ratios, reverse=True)
    assert false_match_counts == sorted(false_match_counts)


def test_search_agrees_with_verify_given_gallery_as_reference(
    cli, synthetic_dataset, probe, search_command
):
    match = cli.get_json(*search_command)["matches"][20]
    photo = synthetic_dataset.val / match["path"]
    expected = cli.get_json(
        *("verify", probe, photo, "--model", synthetic_dataset.model_directory),
        *("--reference", synthetic_dataset.val),
    )
    assert match["score"] == pytest.approx(expected["score"], abs=1e-4)
    assert match["likelihood_ratio"] == pytest.approx(expected["likelihood_ratio"], abs=1e-4)


def test_text_output_explains_expected_strangers(cli, search_command):
    assert f"how many of {GALLERY_SIZE} such strangers" in cli.get_stdout(*search_command)
