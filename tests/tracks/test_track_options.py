"""Every command rejects the options and lists that a track does not accept."""

from pathlib import Path

import pytest
from helpers import read_csv, write_csv

from kinbase.errors import ArgumentError


@pytest.fixture(params=["submit", "evaluate", "score"])
def command(request, synthetic_dataset):
    """Each command that runs a track, without the track and its lists."""
    if request.param == "score":
        rows = [{"score": int(row["label"]) - 0.5} for row in read_csv(synthetic_dataset.pairs)]
        write_csv("scores.csv", rows)
        return ("score", "scores.csv")
    model = ("--model", synthetic_dataset.model_directory, "--faces", synthetic_dataset.val)
    return (request.param, *model)


def test_threshold_outside_score_range_is_rejected(cli, synthetic_dataset, command):
    track = ("--track", 1, "--pairs", synthetic_dataset.pairs)
    message = cli.expect_error(ArgumentError, *command, *track, "--threshold", 7)
    for fragment in ("--threshold", "-1", "7"):
        assert fragment in message


def test_track_3_rejects_threshold(cli, synthetic_dataset, command):
    lists = ("--probes", synthetic_dataset.probes, "--gallery", synthetic_dataset.gallery)
    message = cli.expect_error(ArgumentError, *command, "--track", 3, *lists, "--threshold", 0.1)
    assert "--threshold" in message


def test_track_3_rejects_pair_list(cli, synthetic_dataset, command):
    track = ("--track", 3, "--pairs", synthetic_dataset.pairs)
    assert "--probes and --gallery" in cli.expect_error(ArgumentError, *command, *track)
    assert not Path("submissions").exists()
