"""Perceptual hashes of aligned face crops.

A hash holds the signs of a crop's 16×16 lowest-frequency DCT coefficients. It identifies an image,
not the person in it, and survives renaming and re-encoding. A crop that was aligned differently is
recognised by its variants: the hashes of the crop after small similarity transforms.
"""

from functools import cache

import numpy as np

from kinbase.matching.vectors import split_into_chunks

_FREQUENCY_COUNT = 16
HASH_BITS = _FREQUENCY_COUNT**2
HASH_BYTES = HASH_BITS // 8
_MIN_POSITIVE_COEFFICIENT = 1e-3  # above the rounding noise of a uniform image

# The grid of transforms spans the differences between two detectors' alignments of one photo.
# Each tuple starts with the identity, so the first variant is the crop's own hash.
_ROTATION_DEGREES = (0, -3, 3)
_SCALES = (1, 0.94, 1.06)
_SHIFT_PIXELS = (0, -2, 2)
_LANDMARK_CENTER = (55.5, 72.0)  # (x, y) in a 112×112 crop

# Mirroring a crop negates the coefficients of odd horizontal frequency, which are the odd bits.
_MIRROR_MASK = np.uint8(0b01010101)
_CANDIDATE_COUNT = 32
_QUERIES_PER_CHUNK = 256


def compute_perceptual_hashes(crops: np.ndarray) -> np.ndarray:
    """Hash square RGB crops of shape (N, S, S, 3) into a uint8 array of shape (N, HASH_BYTES)."""
    dct_basis = _compute_dct_basis(crops.shape[1])
    coefficients = dct_basis @ _sum_channels(crops) @ dct_basis.T
    return np.packbits(coefficients.reshape(len(crops), -1) > _MIN_POSITIVE_COEFFICIENT, axis=1)


def compute_hash_variants(crops: np.ndarray) -> np.ndarray:
    """Hash V transforms of RGB crops of shape (N, 112, 112, 3), into shape (N, V, HASH_BYTES)."""
    from kinbase.io.opencv import cv2

    side = crops.shape[1]
    center_x, center_y = _LANDMARK_CENTER
    intensities = _sum_channels(crops)
    grid_shape = (len(crops), *(len(_SHIFT_PIXELS), _FREQUENCY_COUNT) * 2)
    variants = []
    for degrees in _ROTATION_DEGREES:
        rotation = cv2.getRotationMatrix2D(_LANDMARK_CENTER, degrees, 1)
        rotated = np.stack(
            [
                cv2.warpAffine(image, rotation, (side, side), borderMode=cv2.BORDER_REPLICATE)
                for image in intensities
            ]
        )
        for scale in _SCALES:
            row_bases = _compute_shifted_bases(side, scale, center_y)
            column_bases = _compute_shifted_bases(side, scale, center_x)
            coefficients = (row_bases @ rotated @ column_bases.T).reshape(grid_shape)
            bits = coefficients.swapaxes(2, 3) > _MIN_POSITIVE_COEFFICIENT
            variants.append(np.packbits(bits.reshape(len(crops), -1, HASH_BITS), axis=2))
    return np.concatenate(variants, axis=1)


def unpack_signs(hashes: np.ndarray) -> np.ndarray:
    """Return each bit as -1 or 1, so that Hamming distances become a matrix product."""
    return np.unpackbits(hashes, axis=1).astype(np.float32) * 2 - 1


def compute_hamming_distances(hashes: np.ndarray, reference_signs: np.ndarray) -> np.ndarray:
    """Return the (N, M) distances in bits from N hashes to M rows of `unpack_signs`."""
    return np.asarray((HASH_BITS - unpack_signs(hashes) @ reference_signs.T) / 2)


def compute_nearest_distances(hash_variants: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the distance in bits from each image to its nearest reference, mirrored or not.

    The mean signs of an image's variants select the candidate references, and every variant is
    compared with those.

    Args:
        hash_variants: Array of shape (N, V, HASH_BYTES).
        references: Hashes of shape (M, HASH_BYTES).
    """
    reference_signs = unpack_signs(references)
    even_signs = reference_signs[:, 0::2].T.copy()
    odd_signs = reference_signs[:, 1::2].T.copy()
    candidate_count = min(_CANDIDATE_COUNT, len(references))
    distances = []
    for variants in split_into_chunks(hash_variants, _QUERIES_PER_CHUNK):
        mean_signs = np.unpackbits(variants, axis=2).mean(1, dtype=np.float32) * 2 - 1
        odd_scores = mean_signs[:, 1::2].copy() @ odd_signs
        scores = mean_signs[:, 0::2].copy() @ even_signs + np.abs(odd_scores)
        indices = np.argpartition(scores, -candidate_count, axis=1)[:, -candidate_count:]
        is_mirrored = np.take_along_axis(odd_scores, indices, axis=1) < 0
        candidates = references[indices] ^ (is_mirrored[..., None] * _MIRROR_MASK)
        differences = candidates.view(np.uint64)[:, :, None] ^ variants.view(np.uint64)[:, None]
        word_distances = np.moveaxis(np.bitwise_count(differences), 3, 0)
        distances.append(word_distances.astype(np.uint16, order="C").sum(0).min((1, 2)))
    return np.concatenate(distances)


def _sum_channels(crops: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(crops, -1, 0)
    return np.asarray(red.astype(np.uint16) + green + blue, np.float32)


def _compute_dct_basis(side: int) -> np.ndarray:
    return np.cos(np.pi * np.outer(range(_FREQUENCY_COUNT), np.arange(side) + 0.5) / side)


@cache
def _compute_shifted_bases(side: int, scale: float, center: float) -> np.ndarray:
    """Stack, for each shift, the DCT basis of one axis that is resampled about `center`."""
    pixels = np.arange(side)
    bases = []
    for shift in _SHIFT_PIXELS:
        positions = np.clip((pixels - center) * scale + center + shift, 0, side - 1)
        interpolation_weights = np.maximum(0, 1 - np.abs(positions[:, None] - pixels))
        bases.append(_compute_dct_basis(side) @ interpolation_weights)
    return np.vstack(bases).astype(np.float32)
