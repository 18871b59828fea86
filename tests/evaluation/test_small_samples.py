"""Intervals and standard deviations of small samples."""

import statistics

import numpy as np
import pytest
from helpers import write_csv
from scipy import stats

import kinbase
from kinbase.metrics.bootstrap import BootstrapEstimates
from kinbase.metrics.sample_sizes import count_effective_families


@pytest.fixture
def score_pairs():
    """Write 80 families' pairs and return a function that scores noisy systems on them.

    The type `gfgd` has four rows of two families, and `bb` has 40 rows without an error.
    """
    labels = np.tile([1, 0], 80)
    types = np.repeat(["gfgd", "bb", "fd"], [4, 40, 116])
    rows = [
        {
            "p1": f"F{index // 2}/MID1/a.jpg",
            "p2": f"F{(index // 2 + 1 - label) % 80}/MID2/b.jpg",
            "ptype": types[index],
            "label": label,
            "fold": index // 40 + 1,
        }
        for index, label in enumerate(labels)
    ]
    write_csv("pairs.csv", rows)

    def score_systems(*seeds):
        systems = []
        for seed in seeds:
            noise = np.random.default_rng(seed).normal(size=len(labels))
            scores = labels + np.where(types == "fd", noise, 0)
            scores[0] = 0  # one error among the four rows
            systems.append(scores)
        return kinbase.score(systems, track=1, pairs="pairs.csv", threshold=0.5, resamples=200)

    return score_systems


def list_intervals(section):
    intervals = list(section.get("intervals", {}).values())
    for value in section.values():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                intervals += list_intervals(item)
    return intervals


def test_type_of_four_rows_has_metrics_but_no_intervals(score_pairs):
    metrics = score_pairs(0)["by_type"]["gfgd"]
    assert metrics["accuracy"] == 0.75
    assert "intervals" not in metrics


def test_large_type_keeps_its_intervals(score_pairs):
    assert score_pairs(0)["by_type"]["fd"]["intervals"].keys() == {"accuracy", "auc", "tpr", "fpr"}


def test_no_metric_or_difference_has_zero_width_interval(score_pairs):
    assert all(high - low > 1e-6 for low, high in list_intervals(score_pairs(0, 1)))


def test_fpr_below_one_row_has_no_interval(score_pairs):
    assert score_pairs(0)["tpr_at_fpr"]["intervals"].keys() == {"0.1", "0.2"}


def test_omitted_intervals_are_explained(score_pairs):
    assert any("Intervals are omitted" in note for note in score_pairs(0)["notes"])


def test_folds_have_sample_standard_deviation(score_pairs):
    result = score_pairs(0)
    expected = statistics.stdev(fold["accuracy"] for fold in result["by_fold"].values())
    assert result["fold_accuracy"]["std"] == pytest.approx(expected)


@pytest.mark.parametrize("family_count", [8, 15, 29])
def test_interval_of_few_families_is_as_wide_as_students(family_count):
    values = np.random.default_rng(0).normal(size=family_count)
    # The bootstrap distribution of a mean, without its Monte Carlo error.
    distribution = stats.norm(values.mean(), values.std() / family_count**0.5)
    replicates = distribution.ppf(np.linspace(0, 1, 20_001)[1:-1])
    path = ("mean",)
    estimates = BootstrapEstimates({path: values.mean()}, {path: replicates}, {path: family_count})
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert estimates.compute_interval(path) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("row_families", "expected"),
    [
        ([(family, family) for family in range(6)] * 3, 6),
        ([(0, 0)] * 8 + [(1, 1), (2, 2)], 100 / 66),
        ([(0, 1), (2, 3)], 2),
    ],
    ids=["equal families", "one dominant family", "fewer rows than families"],
)
def test_effective_family_count(row_families, expected):
    group_indices = np.zeros(len(row_families), int)
    [size] = count_effective_families(np.array(row_families), group_indices, 1)
    assert size == pytest.approx(expected)
