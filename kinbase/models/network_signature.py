"""Tell whether two embeddings files come from one network, without storing either's embeddings."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from kinbase.data.images.embeddings_file import EmbeddingsFile
from kinbase.errors import DatasetError
from kinbase.matching.vectors import unit

_MAX_SAMPLE_SIZE = 4096
_DIMENSIONS_PER_AXIS = 4
_ROWS_PER_AXIS = 8  # so that the axes span no single embedding
# The same network's other faces keep this fraction of the held-out excess energy; another's, none.
_MIN_EXCESS_FRACTION = 0.35
_STANDARD_ERROR_COUNT = 3
_ROWS_PER_INDEPENDENT_SAMPLE = 3  # photos of one person are alike
_MIN_ROW_COUNT = 16

_ANCHOR_BITS = 8
_ANCHOR_PATH_DEPTH = 3  # family, member and file name
_MIN_ANCHOR_COUNT = 16
_MIN_SAME_NETWORK_AGREEMENT = 0.9  # the fraction of equal bits at a cosine of 0.95
_MAX_OTHER_IMAGE_AGREEMENT = 0.62


@dataclass(frozen=True)
class NetworkSignature:
    """Statistics of an embeddings file that identify its network. Field names are stored keys.

    Attributes:
        mean: The mean unit embedding, of shape (D,).
        axes: The K principal axes of the first half of the rows, of shape (K, D).
        excess_energy: The second half's energy along `axes`, above that along random axes. Its
            two values are the mean and its standard error.
        anchor_keys: The hashes of a sample of the paths.
        anchor_codes: One byte for each of those: the signs of random projections of its row.
    """

    mean: np.ndarray
    axes: np.ndarray
    excess_energy: np.ndarray
    anchor_keys: np.ndarray
    anchor_codes: np.ndarray

    @classmethod
    def from_file(cls, content: EmbeddingsFile) -> Self:
        """Compute the signature of the network that made `content`."""
        paths, embeddings = _sample_faces(content)
        mean = embeddings.mean(0)
        deviations = unit(embeddings - mean)
        # The rows are sorted by path, so the halves show different people.
        first_half, second_half = np.array_split(deviations, 2)
        axis_count = min(len(mean) // _DIMENSIONS_PER_AXIS, len(first_half) // _ROWS_PER_AXIS)
        axes = np.linalg.svd(first_half, full_matrices=False).Vh[:axis_count]
        return cls(
            mean=mean,
            axes=axes,
            excess_energy=_measure_excess_energy(second_half, axes),
            anchor_keys=_hash_paths(paths),
            anchor_codes=_encode_anchors(deviations),
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restore a signature from the result of `to_arrays`."""
        return cls(**arrays)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays under their stored keys."""
        return dict(vars(self))

    def check_same_network(self, content: EmbeddingsFile, path: Path) -> None:
        """Raise DatasetError if `content`, which was read from `path`, is from another network.

        Images that both files list must have the same embeddings. Other images must vary along the
        same principal axes. A file that is too small to tell passes.
        """
        embedding_size = content.embeddings.shape[1]
        if embedding_size != len(self.mean):
            raise DatasetError(
                f"The embeddings in {path} have {embedding_size} dimensions, and the model's have "
                f"{len(self.mean)}: compute them with the same network."
            )
        if self._is_other_network(content):
            raise DatasetError(
                f"The embeddings in {path} are from another network than those that the model was "
                "made from: compute them with the same network and preprocessing."
            )

    def _is_other_network(self, content: EmbeddingsFile) -> bool:
        _, embeddings = _sample_faces(content)
        expected, expected_error = self.excess_energy
        actual, actual_error = _measure_excess_energy(unit(embeddings - self.mean), self.axes)
        margin = _STANDARD_ERROR_COUNT * np.hypot(actual_error, expected_error)
        min_excess = _MIN_EXCESS_FRACTION * expected
        agreement = self._measure_anchor_agreement(content)
        if agreement is None:
            return bool(actual < min(min_excess, expected - margin))
        # Another data set may reuse the paths. Then only the principal axes show the same network.
        has_same_axes = actual > max(min_excess, margin)
        has_other_images = has_same_axes and agreement < _MAX_OTHER_IMAGE_AGREEMENT
        return agreement < _MIN_SAME_NETWORK_AGREEMENT and not has_other_images

    def _measure_anchor_agreement(self, content: EmbeddingsFile) -> float | None:
        """Return the fraction of equal bits for the shared paths, or None if there are too few."""
        face_rows = np.flatnonzero(~content.no_face_mask)
        keys = _hash_paths([content.paths[row] for row in face_rows])
        _, anchor_indices, indices = np.intersect1d(self.anchor_keys, keys, return_indices=True)
        if len(indices) < _MIN_ANCHOR_COUNT:
            return None
        codes = _encode_anchors(unit(content.embeddings[face_rows[indices]]) - self.mean)
        differing_bits = np.bitwise_count(codes ^ self.anchor_codes[anchor_indices])
        return float(1 - differing_bits.mean() / _ANCHOR_BITS)


def _sample_faces(content: EmbeddingsFile) -> tuple[list[str], np.ndarray]:
    """Return the paths and unit embeddings of evenly spaced faces, in the order of their paths."""
    rows = sorted(np.flatnonzero(~content.no_face_mask), key=content.paths.__getitem__)
    rows = rows[:: 1 + len(rows) // _MAX_SAMPLE_SIZE]
    return [content.paths[row] for row in rows], unit(content.embeddings[rows])


def _measure_excess_energy(deviations: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return the mean and standard error of unit rows' energy along `axes`, less chance."""
    if len(deviations) < _MIN_ROW_COUNT:
        return np.array([0, np.inf])
    axis_count, embedding_size = axes.shape
    energies = np.square(deviations @ axes.T).sum(1) - axis_count / embedding_size
    standard_error = energies.std() / np.sqrt(len(energies) / _ROWS_PER_INDEPENDENT_SAMPLE)
    return np.array([energies.mean(), standard_error], float)


def _hash_paths(paths: list[str]) -> np.ndarray:
    """Hash the end of each path, which does not depend on the directory that it is relative to."""
    endings = ("/".join(path.split("/")[-_ANCHOR_PATH_DEPTH:]) for path in paths)
    return np.array([zlib.crc32(ending.encode(errors="replace")) for ending in endings], np.uint32)


def _encode_anchors(deviations: np.ndarray) -> np.ndarray:
    # Unlike a `Generator`, a `RandomState` gives the same numbers in every NumPy release.
    directions = np.random.RandomState(0).standard_normal((deviations.shape[1], _ANCHOR_BITS))
    return np.packbits(deviations @ directions > 0, axis=1).ravel()
