"""The nuisance projection and the crowding model, on simulated embeddings."""

import numpy as np
import pytest
from helpers import l2_normalize

from kinbase.matching.crowding import CrowdingModel
from kinbase.matching.nuisance import NuisanceProjection

SIZE = 64


def sample_faces(count, seed):
    return l2_normalize(np.random.default_rng(seed).normal(size=(count, SIZE))).astype(np.float32)


def fit_projection(shifts, member_sizes=()):
    return NuisanceProjection.fit(sample_faces(500, 0), shifts, np.full(SIZE, 1e-3), member_sizes)


def test_projection_is_invariant_to_combination_of_fitted_shifts():
    shifts = 0.3 * sample_faces(3, 1)
    projection = fit_projection(shifts)
    faces = sample_faces(10, 2)
    shifted_faces = faces + 2 * shifts[0] - shifts[2]
    np.testing.assert_allclose(
        projection.project(shifted_faces), projection.project(faces), atol=1e-5
    )


def test_projection_keeps_ensemble_members_apart():
    projection = fit_projection(0.3 * sample_faces(3, 1), member_sizes=(40, 24))
    faces = sample_faces(10, 2) * (np.arange(SIZE) < 40)
    assert not projection.project(faces)[:, 40:].any()


def test_coordinate_with_four_times_the_shift_variance_gets_half_the_scale():
    shift_variances = np.repeat([1e-3, 4e-3], SIZE // 2)
    projection = NuisanceProjection.fit(sample_faces(2000, 0), sample_faces(1, 1), shift_variances)
    stable_scale, sensitive_scale = projection.scales.reshape(2, -1).mean(1)
    assert sensitive_scale / stable_scale == pytest.approx(0.5, abs=0.02)


def simulate_crowd(family_count, seed):
    """Return ten faces of each family, of which the first is in a crowd, as (family, 10, D)."""
    faces = sample_faces(10 * family_count, seed).reshape(family_count, 10, SIZE)
    faces += 0.5 * sample_faces(family_count, seed + 1)[:, None]
    faces[:, 0] += 0.7 * np.eye(SIZE, dtype=np.float32)[0]
    return l2_normalize(faces.reshape(-1, SIZE)).reshape(faces.shape)


def fit_crowding(family_count):
    faces = simulate_crowd(family_count, seed=0).reshape(-1, SIZE)
    return CrowdingModel.fit(faces, faces, np.arange(family_count).repeat(10))


def test_crowd_vectors_explain_most_similarity_of_unseen_strangers_in_crowd():
    faces = simulate_crowd(200, seed=2)[:, 0]
    crowd_vectors = fit_crowding(200).compute_crowd_vectors(faces)
    similarity = (faces[1:] * faces[:-1]).sum(1).mean()
    explained_similarity = (crowd_vectors[1:] * crowd_vectors[:-1]).sum(1).mean()
    assert similarity > 0.2
    assert explained_similarity == pytest.approx(similarity, rel=0.5)


def test_crowd_vectors_leave_most_similarity_of_relatives():
    faces = simulate_crowd(200, seed=2)
    crowding = fit_crowding(200)
    first, second = (crowding.compute_crowd_vectors(faces[:, index]) for index in (1, 2))
    assert (first * second).sum(1).mean() < (faces[:, 1] * faces[:, 2]).sum(1).mean() / 3


def test_few_families_give_no_crowding_model():
    assert fit_crowding(30) is None
