"""Cohort centroids, and scoring with families held out."""

from dataclasses import replace

import numpy as np
from helpers import l2_normalize
from simulated_families import label_families, simulate_families

from kinbase.matching.cohort import Cohort, HeldOutScorer


def test_outlier_family_gets_no_centroid():
    _, embeddings = simulate_families(seed=3, family_count=60, photo_count=2)
    embeddings[0, :, :, 0] += 30
    faces = label_families(embeddings)
    cohort = Cohort.from_embeddings(faces, max_centroids=256, members_per_centroid=8)
    centroids = cohort.compute_centroids()
    outlier_members = faces.member_embeddings[:3]
    assert len(centroids) > 1
    assert (l2_normalize(centroids) @ l2_normalize(outlier_members).T).max() < 0.9


def test_held_out_score_ignores_families_of_its_pair():
    _, embeddings = simulate_families(seed=4, family_count=60, photo_count=2)
    faces = label_families(embeddings)
    cohort = Cohort.from_embeddings(faces)
    face_pair = np.array([[0, 6]])  # of families 0 and 1

    def score_with_shifted_families(families):
        shifts = np.float32(0.1) * np.isin(cohort.family_labels, families)[:, None]
        shifted_cohort = replace(cohort, family_means=cohort.family_means + shifts)
        no_centroids = cohort.family_means[:0]
        return HeldOutScorer(faces, shifted_cohort, no_centroids, ()).score_pairs(face_pair)

    baseline_score = score_with_shifted_families([])
    assert score_with_shifted_families([0, 1]) == baseline_score
    assert score_with_shifted_families([2]) != baseline_score
