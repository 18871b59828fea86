"""The families that rows are resampled by, where the paths do not identify them."""

import numpy as np
import pytest

from kinbase.data.trials.lists import TrialList
from kinbase.evaluation.hard_negatives import HardNegativeEvaluator
from kinbase.metrics.bootstrap import Resampling


def infer_row_families(entries, labels):
    trial_list = TrialList("pairs.csv", entries, np.arange(len(entries)), np.array(labels))
    return HardNegativeEvaluator(trial_list, None, Resampling()).row_families.tolist()


@pytest.mark.parametrize("prefix", ["", "data/test/"])
def test_families_are_inferred_from_kin_rows(prefix):
    name_pairs = [("a", "b"), ("b", "c"), ("d", "e"), ("a", "e")]
    entries = [(f"{prefix}{first}.jpg", f"{prefix}{second}.jpg") for first, second in name_pairs]
    assert infer_row_families(entries, [1, 1, 1, 0]) == [[0, 0], [0, 0], [1, 1], [0, 1]]


@pytest.mark.parametrize(
    ("rows", "expected_families"),
    [
        pytest.param(
            [("a/x", "a/y", 1), ("a/x", "a/z", 0), ("b/x", "b/y", 1), ("a/x", "b/y", 0)],
            [[0, 0], [0, 0], [1, 1], [0, 1]],
            id="non-kin spouses stay in their family",
        ),
        pytest.param(
            [("a/x", "a/y", 1), ("a/x", "a/y", 0), ("b/x", "b/y", 1)],
            [[1, 1], [2, 3], [0, 0]],
            id="directories with contradictory labels are not members",
        ),
        pytest.param(
            [("a/x", "b/y", 1), ("a/x", "c/y", 0)],
            [[0, 0], [0, 1]],
            id="a kin row merges two directories",
        ),
    ],
)
def test_directories_are_families_unless_labels_contradict(rows, expected_families):
    entries = [
        (f"{first}/{index}.jpg", f"{second}/{index}.jpg")
        for index, (first, second, _) in enumerate(rows)
    ]
    labels = [label for _, _, label in rows]
    assert infer_row_families(entries, labels) == expected_families
