"""`kinbase.nearest` against scikit-learn's brute-force search."""

import numpy as np
from sklearn.neighbors import NearestNeighbors

import kinbase


def test_nearest_equals_brute_force_search_across_blocks():
    rng = np.random.default_rng(0)
    gallery = rng.normal(size=(20_000, 16)) * rng.uniform(0.1, 9, (20_000, 1))
    gallery = gallery.astype(np.float32)
    gallery.flags.writeable = False
    probes = rng.normal(size=(7, 16))
    reference = NearestNeighbors(metric="cosine").fit(gallery)
    expected_distances, expected_indices = reference.kneighbors(probes, 50)

    indices, similarities = kinbase.nearest(probes, gallery, 50)
    np.testing.assert_array_equal(indices, expected_indices)
    np.testing.assert_allclose(similarities, 1 - expected_distances, atol=1e-5)


def test_nearest_limits_top_to_gallery_size():
    rng = np.random.default_rng(0)
    indices, _ = kinbase.nearest(rng.normal(size=(7, 16)), rng.normal(size=(3, 16)), 50)
    assert indices.shape == (7, 3)
