"""Normalise, group and average embeddings. A row of zeros stands for an image without a face."""

from collections.abc import Sequence

import numpy as np

NO_FACE_SCORE = -1.0  # the score of a comparison in which an image has no face


def compute_norms(vectors: np.ndarray) -> np.ndarray:
    """Return the L2 norms along the last axis, which is kept. They are never 0, for division."""
    squared_norms = np.einsum("...d,...d->...", vectors, vectors)[..., None]
    return np.asarray(np.maximum(np.sqrt(squared_norms), np.finfo(vectors.dtype).tiny))


def unit(embeddings: np.ndarray) -> np.ndarray:
    """L2-normalise `embeddings` along the last axis. A row of zeros stays zero."""
    return embeddings / compute_norms(embeddings)


def compute_covariance(vectors: np.ndarray, ridge: float) -> np.ndarray:
    """Return the covariance of `vectors` (N, D), plus `ridge` times their mean variance."""
    deviations = vectors - vectors.mean(0)
    covariance = (deviations.T @ deviations).astype(float) / len(vectors)
    mean_variance = max(covariance.diagonal().mean(), 1e-12)
    return np.asarray(covariance + ridge * mean_variance * np.eye(len(covariance)))


def select_leaders(unit_vectors: np.ndarray, max_cosine: float) -> list[int]:
    """Return the index of each row whose cosine with all earlier selected rows is at most that."""
    leaders = []
    is_covered = np.zeros(len(unit_vectors), bool)
    for index, vector in enumerate(unit_vectors):
        if not is_covered[index]:
            leaders.append(index)
            is_covered[index:] |= unit_vectors[index:] @ vector > max_cosine
    return leaders


def split_into_chunks(array: np.ndarray, chunk_size: int, axis: int = 0) -> list[np.ndarray]:
    """Return views of at most `chunk_size` entries along `axis`. An empty array gives one view."""
    return np.split(array, range(chunk_size, array.shape[axis], chunk_size), axis)


def split_by_ensemble_member(embeddings: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    """Split the last axis into each ensemble member's embedding.

    Args:
        embeddings: Array of shape (..., D).
        sizes: Each member's embedding size. It is empty for a single model.
    """
    return np.split(embeddings, np.cumsum(sizes)[:-1], -1)


def group_indices_by_label(labels: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each integer label that occurs, in ascending order of label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def average_by_label(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the mean row of each integer label that occurs, in ascending order of label."""
    return average_groups(vectors, group_indices_by_label(labels))


def average_groups(vectors: np.ndarray, groups: Sequence[Sequence[int] | np.ndarray]) -> np.ndarray:
    """Return the mean row of each group, which is a non-empty sequence of row indices."""
    means = vectors[[indices[0] for indices in groups]]
    for group_index, indices in enumerate(groups):
        if len(indices) > 1:
            means[group_index] = vectors[np.asarray(indices)].mean(0)
    return means


def sum_by_label(
    vectors: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the weighted sum of the rows of each label from 0 to the highest."""
    from scipy.sparse import csr_matrix

    if weights is None:
        weights = np.ones(len(labels), vectors.dtype)
    membership = csr_matrix((weights, (labels, np.arange(len(labels)))))
    return np.asarray(membership @ vectors)


def zero_faceless_rows(embeddings: np.ndarray, no_face_mask: np.ndarray) -> np.ndarray:
    """Return `embeddings` with zeros where `no_face_mask` is True, as scorers expect them."""
    if not no_face_mask.any():
        return embeddings
    return np.where(no_face_mask[:, None], embeddings.dtype.type(0), embeddings)


def has_face(embeddings: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that are not all zeros."""
    return np.asarray(embeddings.any(1))


def drop_faceless_indices(
    embeddings: np.ndarray, groups: Sequence[Sequence[int]]
) -> tuple[Sequence[Sequence[int]], np.ndarray]:
    """Remove the images without a face from groups of row indices.

    Returns:
        The groups, of which one without any face is unchanged, and a mask of those with a face.
    """
    face_mask = has_face(embeddings)
    if face_mask.all():
        return groups, np.ones(len(groups), bool)
    groups = [[index for index in indices if face_mask[index]] or indices for indices in groups]
    return groups, face_mask[[indices[0] for indices in groups]]
