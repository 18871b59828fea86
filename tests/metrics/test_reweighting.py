"""Metrics under cluster weights, against scikit-learn's under the equivalent row weights."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

from kinbase.metrics.bootstrap import cluster_rows
from kinbase.metrics.reweighting import BinnedSums, RankedRows, WeightedRoc

SINGLE_CLASS_GROUP = 2
EMPTY_GROUP = 4
RNG = np.random.default_rng(0)
GROUPS = RNG.integers(EMPTY_GROUP, size=500)
LABELS = np.where(GROUPS == SINGLE_CLASS_GROUP, 1, RNG.integers(2, size=500))
SCORES = RNG.integers(30, size=500) + 6 * LABELS  # with many ties
ROW_CLUSTERS = RNG.integers(40, size=500)
CLUSTER_WEIGHTS = RNG.integers(3, size=40)
ROW_WEIGHTS = CLUSTER_WEIGHTS[ROW_CLUSTERS]


@pytest.fixture
def grouped_aucs():
    rows = RankedRows(SCORES, LABELS, ROW_CLUSTERS, GROUPS, EMPTY_GROUP + 1)
    return WeightedRoc(rows, CLUSTER_WEIGHTS).compute_aucs()


@pytest.fixture
def roc():
    return WeightedRoc(RankedRows(SCORES, LABELS, ROW_CLUSTERS), CLUSTER_WEIGHTS)


def test_auc_equals_scikit_learn(roc):
    expected = roc_auc_score(LABELS, SCORES, sample_weight=ROW_WEIGHTS)
    assert roc.compute_aucs() == pytest.approx([expected])


@pytest.mark.parametrize("group", [0, 1, 3])
def test_grouped_auc_equals_scikit_learn(grouped_aucs, group):
    mask = group == GROUPS
    expected = roc_auc_score(LABELS[mask], SCORES[mask], sample_weight=ROW_WEIGHTS[mask])
    assert grouped_aucs[group] == pytest.approx(expected)


@pytest.mark.parametrize("group", [SINGLE_CLASS_GROUP, EMPTY_GROUP])
def test_auc_of_group_without_both_classes_is_nan(grouped_aucs, group):
    assert np.isnan(grouped_aucs[group])


def test_tprs_equal_scikit_learn_at_and_between_points(roc):
    fpr, tpr, _ = roc_curve(LABELS, SCORES, sample_weight=ROW_WEIGHTS, drop_intermediate=False)
    max_fprs = (*fpr, *(fpr + 1e-4))
    expected = [tpr[fpr <= max_fpr].max() for max_fpr in max_fprs]
    assert roc.compute_tprs(max_fprs) == pytest.approx(expected)


@pytest.mark.parametrize("class_scales", [(1, 1), (2.5, 0.7), (1000, 1), (1, 1000)])
def test_best_accuracy_equals_exhaustive_search(roc, class_scales):
    weights = ROW_WEIGHTS * np.take(class_scales, LABELS)
    accuracies = [
        np.average((threshold <= SCORES) == LABELS, weights=weights) for threshold in range(40)
    ]
    assert roc.compute_best_accuracy(np.array(class_scales, float)) == pytest.approx(
        max(accuracies)
    )


def test_binned_sums_equal_sums_over_rows():
    bins = 2 * GROUPS + 1  # the first, the last and every second bin are empty
    sums = BinnedSums(ROW_CLUSTERS, bins, 9, SCORES / 7).compute_sums(CLUSTER_WEIGHTS)
    assert sums == pytest.approx(np.bincount(bins, ROW_WEIGHTS * SCORES / 7, 9))


def test_rows_of_same_two_families_share_cluster_in_either_order():
    cluster_families, row_clusters = cluster_rows(np.array([[2, 0], [1, 1], [0, 2], [0, 1]]))
    assert cluster_families[row_clusters].tolist() == [[0, 2], [1, 1], [0, 2], [0, 1]]
    assert len(cluster_families) == 3
