"""The closed-form kinship projection."""

import numpy as np
import pytest

from kinbase.matching.projection import fit_kinship_projection


@pytest.fixture(scope="module")
def embeddings():
    """400 consecutive pairs of relatives, who are alike in the first three coordinates only."""
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(800, 12))
    embeddings[:, :3] = 0.3 * embeddings[:, :3] + rng.normal(size=(400, 3)).repeat(2, 0)
    return embeddings


@pytest.fixture(scope="module")
def projection(embeddings):
    member_labels = np.arange(800)
    relative_pairs = list(member_labels.reshape(400, 1, 2))
    return fit_kinship_projection(
        embeddings, member_labels, relative_pairs, kin_shrinkage=0.1, total_shrinkage=0.1, power=0.5
    )


def test_projection_stretches_coordinates_that_relatives_share(projection):
    gains = np.linalg.norm(projection.matrix, axis=0)
    assert gains[:3].min() > 2 * gains[3:].max()


def test_projection_centers_embeddings(projection, embeddings):
    assert np.abs(projection(embeddings).mean(0)).max() < 1e-5
