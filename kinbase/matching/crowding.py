"""Find the regions of an embedding space that unrelated faces crowd into.

Babies resemble one another whatever their family, and so do faces in sunglasses or in old prints.
Such regions are the modes of the faces' density. They come from the embeddings alone: nothing
says what their faces have in common, and each is a mean over many families.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Self

import numpy as np

from kinbase.matching.vectors import compute_covariance, select_leaders, unit

_MIN_FAMILIES = 60
_MIN_FAMILIES_PER_MODE = 20
_FAMILY_FRACTION_PER_MODE = 0.2
_MAX_MODES = 48
_MIN_FAMILIES_PER_EXTRA_MODE = 4
_MAX_FACES = 10_000
_START_COUNT = 256
_MEAN_SHIFT_STEP_COUNT = 10
_MAX_MODE_COSINE = 0.5  # above this, two modes are one
_RIDGE = 0.04
# A face's membership rises from 0 to 1 over these standard scores of its cosine with a mode.
_MEMBERSHIP_RAMP = (1, 2.5)


@dataclass(frozen=True)
class CrowdingModel:
    """M modes, and what the faces of each have in common. Field names are stored keys.

    Attributes:
        mean: The mean of the vectors that it was fitted on, of shape (D,).
        whitening: The (D, D) map into the space of the modes.
        modes: Rows of shape (M, D), scaled so that a unit vector's product is a standard score.
        loadings: The (M, M) map from a face's memberships to its crowd vector.
    """

    mean: np.ndarray
    whitening: np.ndarray
    modes: np.ndarray
    loadings: np.ndarray

    @classmethod
    def fit(
        cls, vectors: np.ndarray, residuals: np.ndarray, family_labels: np.ndarray
    ) -> Self | None:
        """Fit the model, or return None if there are too few families to tell a crowd from one.

        Args:
            vectors: The N faces' vectors, in which the modes are sought.
            residuals: For each face, the vector whose dot products are scores.
            family_labels: Each face's family.
        """
        rng = np.random.default_rng(0)
        indices = rng.permutation(len(vectors))[:_MAX_FACES]
        indices = indices[np.argsort(family_labels[indices], kind="stable")]
        families, family_indices = np.unique(family_labels[indices], return_inverse=True)
        if len(families) < _MIN_FAMILIES:
            return None
        vectors = vectors[indices]
        mean = vectors.mean(0)
        variances, axes = np.linalg.eigh(compute_covariance(vectors, _RIDGE))
        whitening = (axes / np.sqrt(variances)).astype(np.float32)
        points = unit((vectors - mean) @ whitening)

        mode_count = min(_MAX_MODES, len(families) // _MIN_FAMILIES_PER_EXTRA_MODE)
        modes = _select_distinct_modes(_find_modes(points, family_indices, rng), mode_count)
        modes /= (points @ modes.T).std(0)[:, None].clip(1e-6)
        memberships = _compute_memberships(points, modes)
        centered_memberships = memberships - memberships.mean(0)
        coefficients = np.linalg.lstsq(centered_memberships, residuals[indices], rcond=1e-3)[0]
        # The triangular factor gives the same dot products as the coefficients, in M columns.
        loadings = np.linalg.qr(coefficients.T, mode="r").T
        return cls(mean, whitening, modes, loadings.astype(np.float32))

    def compute_crowd_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Return rows whose dot product is the score that two faces owe to their crowds."""
        points = unit((vectors - self.mean) @ self.whitening)
        return np.asarray(_compute_memberships(points, self.modes) @ self.loadings)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays under their stored keys."""
        return asdict(self)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restore a model from the result of `to_arrays`."""
        return cls(*(arrays[field.name] for field in fields(cls)))


def _find_modes(
    points: np.ndarray, family_indices: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Run mean shift in which a family has one vote, so that no mode is a family's own face.

    Args:
        points: Unit vectors of shape (N, D), sorted by family.
        family_indices: Each point's family, numbered from 0.
        rng: Selects the starting points.

    Returns:
        For each start, the mean of its neighbours, which is longer where they are denser.
    """
    family_starts = np.unique(family_indices, return_index=True)[1]
    voter_count = max(_MIN_FAMILIES_PER_MODE, round(_FAMILY_FRACTION_PER_MODE * len(family_starts)))
    modes = rng.permutation(points)[:_START_COUNT]
    for _ in range(_MEAN_SHIFT_STEP_COUNT):
        similarities = modes @ points.T
        family_maxima = np.maximum.reduceat(similarities, family_starts, axis=1)
        cutoffs = np.sort(family_maxima, 1)[:, -voter_count, None]
        is_voter = (similarities == family_maxima[:, family_indices]) & (similarities >= cutoffs)
        votes = is_voter.astype(np.float32)
        modes = votes @ points / votes.sum(1, keepdims=True)
    return modes


def _select_distinct_modes(modes: np.ndarray, max_count: int) -> np.ndarray:
    """Return the unit directions of the densest modes, without near-duplicates."""
    directions = unit(modes[np.argsort(-np.linalg.norm(modes, axis=1))])
    return directions[select_leaders(directions, _MAX_MODE_COSINE)[:max_count]]


def _compute_memberships(points: np.ndarray, modes: np.ndarray) -> np.ndarray:
    start, stop = _MEMBERSHIP_RAMP
    return np.asarray(((points @ modes.T - start) / (stop - start)).clip(0, 1))
