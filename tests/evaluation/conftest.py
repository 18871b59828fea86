"""Input files for `kinbase score`."""

from pathlib import Path

import numpy as np
import pytest
from helpers import read_csv, write_csv


@pytest.fixture
def write_lines():
    """A function that writes a text file in the working directory, and returns its name."""

    def write(file_name, *lines):
        Path(file_name).write_text("".join(f"{line}\n" for line in lines))
        return file_name

    return write


@pytest.fixture
def pair_rows(synthetic_dataset):
    """The rows of `pairs.csv`: the validation pairs, with an extra column `Age Gap`."""
    rows = [
        {**row, "Age Gap": f"{index % 3}0"}
        for index, row in enumerate(read_csv(synthetic_dataset.pairs))
    ]
    write_csv("pairs.csv", rows)
    return rows


@pytest.fixture
def scores_by_file(pair_rows):
    """Ten files of scores for `pairs.csv`, each more accurate than the one before."""
    rng = np.random.default_rng(0)
    labels = np.array([int(row["label"]) for row in pair_rows])
    scores_by_file = {}
    for run_index in range(10):
        path = Path(f"run{run_index}/scores.csv")
        scores = (run_index / 4 * labels + rng.normal(size=len(labels))).round(1)
        path.parent.mkdir()
        write_csv(path, [{"index": index, "score": score} for index, score in enumerate(scores)])
        scores_by_file[path.as_posix()] = scores
    return scores_by_file


@pytest.fixture
def pair_options(pair_rows):
    """The options of `score` and `evaluate` that select `pairs.csv`."""
    return ("--track", 1, "--pairs", "pairs.csv", "--resamples", 50)
