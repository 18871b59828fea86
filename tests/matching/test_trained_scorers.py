"""The scorers that training produces, against values computed from their formulas."""

import numpy as np
import pytest

from kinbase.matching.scorers.cohort_normalized import CohortNormalizedScorer
from kinbase.matching.scorers.fusion import FusionScorer

# The penalties of these faces, their similarities to the nearest centroid, are 0.3, 0.1 and 0.18.
EMBEDDINGS = np.array([[2.0, 0], [0, 3], [3, 4]])
CENTROIDS = 0.5 * np.array([[0.6, 0], [0, 0.2]])


def test_cohort_normalized_pair_score_subtracts_both_penalties():
    scores = CohortNormalizedScorer([CENTROIDS]).rows(EMBEDDINGS, np.array([[0, 2], [1, 2]]))
    assert scores == pytest.approx([0.6 - 0.48, 0.8 - 0.28])


def test_cohort_normalized_triplet_score_penalizes_mean_of_parents():
    scores = CohortNormalizedScorer([CENTROIDS]).rows(EMBEDDINGS, np.array([[0, 1, 2]]))
    # The parents' mean has the cosine 1.4 / √2 to the child, and the penalty 0.3 / √2.
    assert scores == pytest.approx(1.1 / 2**0.5 - 0.18)


@pytest.mark.parametrize(
    ("relation_type", "person_count", "expected_logit"),
    [
        ("fd", 2, 3 + 1),
        ("sibs", 2, 2 + 0.5),
        ("gmgs", 2, 4.5 + 0.5),
        ("", 2, 3 + 0.5),
        ("cousins", 2, 3 + 0.5),
        ("fms", 3, (4 + 6) / 2 + 0.5),
        ("", 3, 4.5 + 0.5),
    ],
)
def test_fusion_scorer_averages_relations_and_sides_of_each_type(
    relation_type, person_count, expected_logit
):
    scorer = FusionScorer({"weights": None, "tables": None})
    # The stub's logit is the relation's index, plus 1 if the first person is on the left.
    scorer.compute_logits = lambda relation_index, left, _: relation_index + left[:, 0]
    rows = np.arange(person_count)[None]
    score = scorer.rows(np.eye(3), rows, np.array([relation_type]))
    assert score == pytest.approx(np.tanh(expected_logit / 2))
