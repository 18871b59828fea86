"""Scoring files of decisions, and matching their rows to the list."""

import pytest

from kinbase.errors import TableError


@pytest.fixture
def score_command(write_lines):
    """A command that scores `decisions.csv` on three `bb` pairs and one `fs` pair."""
    rows = ("0,a,b,bb,1", "1,c,d,bb,1", "2,a,d,bb,0", "3,a,c,fs,0")
    write_lines("pairs.csv", "index,p1,p2,ptype,labels", *rows)
    write_lines("decisions.csv", "index,label", "0,1", "1,1", "2,0", "3,1")
    return ("score", "decisions.csv", "--track", 1, "--pairs", "pairs.csv")


def test_accuracy_is_averaged_over_rows_not_types(cli, score_command):
    result = cli.get_json(*score_command)
    assert result["accuracy"] == 0.75
    assert result["by_type"]["fs"]["accuracy"] == 0


def test_decisions_have_no_auc(cli, score_command):
    assert cli.get_json(*score_command)["auc"] is None


def test_accuracy_is_printed(cli, score_command):
    assert "0.7500" in cli.get_stdout(*score_command)


def test_shuffled_rows_are_matched_by_index_with_note(cli, write_lines, score_command):
    write_lines("decisions.csv", "index,label", "2,0", "1,1", "0,1", "3,1")
    result = cli.get_json(*score_command)
    assert result["accuracy"] == 0.75
    assert any("go by position" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("rows", "expected_fragments"),
    [
        pytest.param(["0,1", "1,1", "2,0"], ["3 rows", "pairs.csv"], id="too few rows"),
        pytest.param(["1,1", "2,1", "3,0", "4,0"], ["no row for 0"], id="missing index"),
        pytest.param(["0,1", "1,2", "2,0", "3,0"], ["line 3"], id="invalid label"),
    ],
)
def test_invalid_decisions_are_rejected(cli, write_lines, score_command, rows, expected_fragments):
    write_lines("decisions.csv", "index,label", *rows)
    message = cli.expect_error(TableError, *score_command)
    for fragment in ("decisions.csv", *expected_fragments):
        assert fragment in message


def test_kaggle_rows_are_matched_by_pair(cli, write_lines):
    header = "img_pair,is_related"
    write_lines("labels.csv", header, "a.jpg-b.jpg,1", "a.jpg-c.jpg,0", "d.jpg-c.jpg,0")
    write_lines("scores.csv", header, "d.jpg-c.jpg,0.9", "a.jpg-b.jpg,0.6", "a.jpg-c.jpg,0.1")
    result = cli.get_json("score", "scores.csv", "--track", "kaggle", "--pairs", "labels.csv")
    assert result["auc"] == 0.5
