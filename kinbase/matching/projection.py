"""Affine projections of L2-normalised embeddings, fitted in closed form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from kinbase.matching.vectors import unit


@dataclass(frozen=True)
class Projection:
    """The map from an embedding x to `matrix @ unit(x) + bias`.

    Attributes:
        matrix: Array of shape (output size, input size).
        bias: Array of shape (output size,).
    """

    matrix: np.ndarray
    bias: np.ndarray

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        return unit(embeddings) @ self.matrix.T + self.bias

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays under their stored keys."""
        return {"matrix": self.matrix, "bias": self.bias}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restore a projection from the result of `to_arrays`. Other keys are ignored."""
        return cls(arrays["matrix"], arrays["bias"])


def interpolate_with_identity(projection: Projection, fraction: float) -> Projection:
    """Interpolate between the Euclidean metric and that of a square `projection`.

    Args:
        projection: The projection whose metric and centre are used.
        fraction: The weight of its metric, from 0 to 1.
    """
    matrix = projection.matrix.astype(float)
    metric = matrix.T @ matrix
    center = np.linalg.lstsq(matrix, -projection.bias, rcond=None)[0]
    interpolated = np.linalg.cholesky(_shrink_covariance(metric, 1 - fraction)).T
    return Projection(interpolated.astype(np.float32), (-interpolated @ center).astype(np.float32))


def fit_ridge_projection(embeddings: np.ndarray, targets: np.ndarray, ridge: float) -> Projection:
    """Fit a projection from `embeddings` to `targets` by ridge regression.

    Args:
        embeddings: Array of shape (N, D).
        targets: Array of shape (N, output size).
        ridge: The L2 penalty, as a fraction of the mean variance of the unit embeddings.
    """
    inputs = unit(embeddings.astype(np.float32))
    input_mean = inputs.mean(0)
    target_mean = targets.mean(0)
    inputs -= input_mean
    input_size = len(input_mean)
    covariance = (inputs.T @ inputs).astype(float)
    covariance += ridge * np.trace(covariance) / input_size * np.eye(input_size)
    matrix = np.linalg.solve(covariance, inputs.T @ (targets - target_mean)).T
    bias = target_mean - matrix @ input_mean
    return Projection(matrix.astype(np.float32, order="C"), bias.astype(np.float32))


def concatenate_features(
    embeddings: np.ndarray, pooled_features: np.ndarray, weight: float
) -> np.ndarray:
    """Return vectors whose cosine averages the two parts' cosines, with weights 1 and weight²."""
    return np.hstack([unit(embeddings), weight * unit(pooled_features)])


def fit_kinship_projection(
    embeddings: np.ndarray,
    member_labels: np.ndarray,
    relative_pairs: list[np.ndarray],
    kin_shrinkage: float,
    total_shrinkage: float,
    power: float,
    output_size: int | None = None,
) -> Projection:
    """Fit a projection that stretches the directions in which relatives are alike.

    Its rows are the generalised eigenvectors of the cross-covariance of relatives against the
    total covariance. Members weigh equally, and a family by the square root of its pair count.

    Args:
        embeddings: Array of shape (N, D).
        member_labels: Each embedding's member, numbered from 0.
        relative_pairs: For each family, its pairs of related member labels, of shape (P, 2).
        kin_shrinkage: The shrinkage of the cross-covariance towards the identity, from 0 to 1.
        total_shrinkage: The same for the total covariance.
        power: Each eigenvector is scaled by its eigenvalue to this power.
        output_size: How many of the leading eigenvectors to keep. None keeps all.
    """
    from scipy.linalg import eigh
    from scipy.sparse import csr_matrix

    unit_embeddings = unit(embeddings.astype(np.float32, copy=False))
    face_weights = (1 / np.bincount(member_labels)[member_labels]).astype(np.float32)
    averaging_matrix = csr_matrix((face_weights, (member_labels, np.arange(len(member_labels)))))
    member_means = averaging_matrix @ unit_embeddings
    center = member_means.mean(0)
    weighted_deviations = (unit_embeddings - center) * np.sqrt(face_weights)[:, None]

    first_members, second_members = np.concatenate(relative_pairs).T
    pair_weights = np.concatenate(
        [np.full(len(pairs), len(pairs) ** -0.5) for pairs in relative_pairs]
    )
    kinship_matrix = csr_matrix(
        (pair_weights.astype(np.float32), (first_members, second_members)),
        shape=(len(member_means), len(member_means)),
    )
    member_deviations = member_means - center
    cross_covariance = member_deviations.T @ (kinship_matrix @ member_deviations)

    input_size = len(center)
    index_range = (max(0, input_size - output_size), input_size - 1) if output_size else None
    eigenvalues, eigenvectors = eigh(
        _shrink_covariance(cross_covariance + cross_covariance.T, kin_shrinkage),
        _shrink_covariance(weighted_deviations.T @ weighted_deviations, total_shrinkage),
        subset_by_index=index_range,
    )
    matrix = (eigenvectors * eigenvalues.clip(0) ** power).T
    return Projection(matrix.astype(np.float32), (-matrix @ center).astype(np.float32))


def _shrink_covariance(covariance: np.ndarray, shrinkage: float) -> np.ndarray:
    """Scale `covariance` to a mean variance of 1, and shrink it towards the identity."""
    size = len(covariance)
    scaled_covariance = (1 - shrinkage) * covariance * size / abs(np.trace(covariance))
    return np.asarray(scaled_covariance + shrinkage * np.eye(size, dtype=covariance.dtype))
