"""The metrics of track 3, from each accepted form of a ranking."""

import zipfile

import numpy as np
import pytest

import kinbase
from kinbase.errors import TableError


@pytest.fixture
def search_options(write_lines):
    """Three probes, the last of which has no relative, and a gallery of three."""
    write_lines("probes.csv", "index,path,fid", "0,s0,A", "1,s1,B", "2,s2,Z")
    write_lines("gallery.csv", "index,path,fid", "0,0.jpg,A", "1,1.jpg,B", "2,2.jpg,B")
    return ("--track", 3, "--probes", "probes.csv", "--gallery", "gallery.csv")


@pytest.mark.parametrize("file_name", ["integers.csv", "floats.csv", "scores.csv", "entry.zip"])
def test_every_ranking_format_gives_same_metrics(cli, search_options, file_name):
    ranking = np.array([[1, 0, 2], [2, 1, 0], [0, 1, 2]])
    np.savetxt("integers.csv", ranking, "%d", ",")
    np.savetxt("floats.csv", ranking, delimiter=",")
    np.savetxt("scores.csv", [[0.5, 0.9, 0.1], [-0.3, 0.2, 0.4], [0.3, 0.2, 0.1]], delimiter=",")
    with zipfile.ZipFile("entry.zip", "w") as archive:
        archive.write("floats.csv", "predictions.csv")
        archive.writestr("__MACOSX/._predictions.csv", "")
    result = cli.get_json("score", file_name, *search_options)
    expected = {"map": 1.25 / 3, "map_usual": 1.5 / 3, "rank1": 1 / 3, "rank5": 2 / 3}
    assert {metric: result[metric] for metric in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("lines", "expected_fragments"),
    [
        pytest.param(["0,1,2"] * 2, ["2 rows", "probes.csv"], id="too few rows"),
        pytest.param(["0,1,2", "0,1,1", "0,1,2"], ["line 2", "permutation"], id="repeated index"),
        pytest.param(["1,2,3"] * 3, ["lacks 0"], id="1-based indices"),
        pytest.param(["0,1"] * 3, ["2 values", "gallery.csv"], id="too few columns"),
        pytest.param(["0,1,2", "0,nan,2", "0,1,2"], ["line 2"], id="NaN"),
    ],
)
def test_invalid_ranking_is_rejected(cli, write_lines, search_options, lines, expected_fragments):
    write_lines("ranking.csv", *lines)
    message = cli.expect_error(TableError, "score", "ranking.csv", *search_options)
    for fragment in ("ranking.csv", *expected_fragments):
        assert fragment in message


@pytest.fixture(scope="module")
def search_arguments(synthetic_dataset):
    return {
        "track": 3,
        "probes": synthetic_dataset.probes,
        "gallery": synthetic_dataset.gallery,
        "faces": synthetic_dataset.val,
    }


@pytest.fixture(scope="module")
def submission_result(synthetic_dataset, search_arguments, tmp_path_factory):
    """The result of scoring the small network's submission."""
    path = tmp_path_factory.mktemp("submission") / "track3.zip"
    kinbase.submit(model=synthetic_dataset.network, output=path, cache=False, **search_arguments)
    return kinbase.score(path, **search_arguments)


def test_evaluate_agrees_with_scored_submission(
    synthetic_dataset, search_arguments, submission_result
):
    result = kinbase.evaluate(model=synthetic_dataset.network, **search_arguments)
    for key in ("map", "rank5", "intervals", "without_spouses"):
        assert result[key] == submission_result[key]


def test_excluding_spouses_changes_map(submission_result):
    assert submission_result["without_spouses"]["map"] != submission_result["map"]


def test_same_photo_subset_keeps_map_when_no_photo_is_shared(submission_result):
    assert submission_result["without_same_photo"]["map"] == submission_result["map"]
