"""Nuisance attribute projection: remove what image quality and framing add to an embedding.

Relatives' photos share an era and a camera, so fine-tuning learns to count those as resemblance.
Without the projection, two unrelated people look related if both photos are blurred or monochrome.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Self

import numpy as np

from kinbase.matching.vectors import compute_covariance, split_by_ensemble_member, unit

_MIN_DIMENSIONS_PER_DIRECTION = 8  # so that most of a short embedding remains
_MIN_SINGULAR_VALUE = 1e-3  # of the shifts of the mean unit embedding
_MIN_RIDGE = 0.4
_SENSITIVITY_RANGE = (0.01, 10)  # a coordinate's variance under perturbation, relative to its total


@dataclass(frozen=True)
class NuisanceProjection:
    """A linear map that removes K directions from unit embeddings. Field names are stored keys.

    Attributes:
        scales: The factor of each of the D coordinates, which is applied first.
        basis: The directions, as orthonormal rows of shape (K, D).
        estimator: The (D, K) matrix that gives a scaled embedding's extent along each direction.
        mean: The mean unit embedding of the calibration faces.
    """

    scales: np.ndarray
    basis: np.ndarray
    estimator: np.ndarray
    mean: np.ndarray

    @classmethod
    def from_basis(cls, basis: np.ndarray) -> Self:
        """Return the orthogonal projection that removes the rows of `basis`, which may be none."""
        size = basis.shape[1]
        return cls(np.ones(size, np.float32), basis, basis.T, np.zeros(size, np.float32))

    @classmethod
    def fit(
        cls,
        embeddings: np.ndarray,
        mean_shifts: np.ndarray,
        shift_variances: np.ndarray,
        member_sizes: Sequence[int] = (),
    ) -> Self:
        """Fit the projection. Each ensemble member gets its own directions.

        Args:
            embeddings: The unit embeddings of N unperturbed faces, of shape (N, D).
            mean_shifts: The mean shift of such embeddings under each of C conditions, as (C, D).
            shift_variances: The mean squared shift of each coordinate under perturbation.
            member_sizes: The embedding size of each ensemble member; empty for a single model.
        """
        from scipy.linalg import block_diag

        parts = [
            split_by_ensemble_member(array, member_sizes)
            for array in (embeddings, mean_shifts, shift_variances)
        ]
        scales, bases, estimators = zip(*map(_fit_member, *parts), strict=True)
        arrays = (
            np.hstack(scales),
            block_diag(*bases),
            block_diag(*estimators),
            embeddings.mean(0),
        )
        return cls(*(array.astype(np.float32) for array in arrays))

    def project(self, vectors: np.ndarray) -> np.ndarray:
        """Remove the nuisance from unit embeddings, or from means of them, of shape (N, D)."""
        scaled_vectors = vectors * self.scales
        return np.asarray(scaled_vectors - scaled_vectors @ self.estimator @ self.basis)

    def estimate_conditions(self, embeddings: np.ndarray) -> np.ndarray:
        """Return how each photo differs from the calibration photos, of shape (N, K)."""
        return np.asarray(((unit(embeddings) - self.mean) * self.scales) @ self.estimator)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays under their stored keys."""
        return asdict(self)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restore a projection from the result of `to_arrays`."""
        return cls(*(arrays[field.name] for field in fields(cls)))


def solve_against_covariance(embeddings: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return the inverse covariance of `embeddings` (N, D) times `directions` (K, D), as (D, K).

    Each column is the linear discriminant of a shift along one direction.
    """
    count, size = embeddings.shape
    covariance = compute_covariance(embeddings, ridge=max(_MIN_RIDGE, size / count))
    return np.linalg.solve(covariance, directions.T)


def _fit_member(
    embeddings: np.ndarray, mean_shifts: np.ndarray, shift_variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `scales`, `basis` and `estimator` for the columns of one network."""
    # Pooled features react to a photo's condition more than an identity embedding does.
    sensitivities = shift_variances / embeddings.var(0).clip(1e-12)
    scales = sensitivities.clip(*_SENSITIVITY_RANGE) ** -0.5
    scales *= np.linalg.norm(embeddings) / np.linalg.norm(embeddings * scales)

    _, singular_values, directions = np.linalg.svd(mean_shifts * scales, full_matrices=False)
    max_rank = len(scales) // _MIN_DIMENSIONS_PER_DIRECTION
    basis = directions[singular_values > _MIN_SINGULAR_VALUE][:max_rank]
    # Generalised least squares tells a shift from the faces' own variation along its direction,
    # which an orthogonal projection would remove too.
    discriminants = solve_against_covariance(embeddings * scales, basis)
    return scales, basis, discriminants @ np.linalg.inv(basis @ discriminants)
