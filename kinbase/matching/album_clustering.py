"""Cluster an album's faces, given that two faces of one photo usually show two people.

A collage or a sheet of passport photos breaks that rule. So it yields to near-identical faces, and
to faces that a person's other photos confirm. It separates other photos only where they form two
distinct groups that appear together repeatedly, as sisters do.
"""

from functools import partial

import numpy as np

from kinbase.matching.album_linkage import AlbumLinkage, interpolate_cosine
from kinbase.matching.clustering import cluster_faces
from kinbase.matching.vectors import group_indices_by_label, select_leaders, unit

# Fractions of the way from the threshold to a cosine of 1.
_PAIR_FRACTION = 0.22  # two faces clearly show one person
_NEAR_IDENTICAL_FRACTION = 0.4  # and do so even within one photo
_COPY_FRACTION = 0.75  # they are copies of one shot

_MIN_CORROBORATING_PHOTOS = 3
_MAX_DISTINCT_COSINE_RATIO = 0.85  # of the mean cosine between two groups to that within them


def cluster_album_faces(
    vectors: np.ndarray,
    threshold: float,
    *,
    photo_labels: np.ndarray,
    name_labels: np.ndarray,
    kinship_vectors: np.ndarray | None = None,
    crowd_vectors: np.ndarray | None = None,
) -> np.ndarray:
    """Return each face's cluster label, numbered from 0.

    Args:
        vectors: Array of shape (N, D).
        threshold: About the mean cosine above which large clusters merge. See `AlbumLinkage`.
        photo_labels: Each face's photo, numbered from 0.
        name_labels: Each face's known person from 0, or -1. Faces of one known person stay
            together, and two known people never merge.
        kinship_vectors: As in `AlbumLinkage`, or None.
        crowd_vectors: Likewise.
    """
    face_count = len(vectors)
    face_indices = np.arange(face_count)
    is_named = name_labels >= 0
    # The tag of all named faces differs from every photo label.
    name_tags = np.column_stack([face_indices, np.full(face_count, face_count)])[is_named]
    photo_tags = np.column_stack([face_indices, photo_labels])
    vectors = unit(vectors.astype(np.float32, copy=False))
    initial_labels = _encode_rows(name_labels, np.where(is_named, 0, face_indices))
    optional_name_tags = name_tags if is_named.any() else None
    near_identical_cosine = interpolate_cosine(threshold, _NEAR_IDENTICAL_FRACTION)
    [strict_labels] = cluster_faces(
        vectors, [near_identical_cosine], initial_labels, optional_name_tags
    )
    linkage = AlbumLinkage(
        threshold,
        vectors[:, :0] if kinship_vectors is None else kinship_vectors,
        vectors[:, :0] if crowd_vectors is None else crowd_vectors,
    )
    cluster = partial(cluster_faces, vectors, [linkage.threshold], linkage=linkage)
    [labels] = cluster(strict_labels, optional_name_tags)

    has_conflict = _find_conflicts(labels, photo_labels, strict_labels)
    if not has_conflict.any():
        return labels
    [split_labels] = cluster(strict_labels, np.vstack([name_tags, photo_tags[has_conflict]]))
    is_split = np.zeros(face_count, bool)
    is_detached = has_conflict & ~is_named
    for indices in group_indices_by_label(labels):
        conflict_indices = indices[has_conflict[indices]]
        if not len(conflict_indices):
            continue
        if _has_distinct_groups(vectors, indices, split_labels, photo_labels, threshold):
            is_split[indices] = True
            is_detached[indices] = False
        else:
            other_vectors = vectors[indices[~has_conflict[indices]]]
            is_confirmed = _confirm_faces(vectors[conflict_indices], other_vectors, threshold)
            is_detached[conflict_indices[is_confirmed]] = False

    # A detached face can join any person who is not yet in its photo.
    initial_labels = _encode_rows(
        labels,
        np.where(is_split, split_labels, -1),
        np.where(is_detached, _encode_rows(photo_labels, strict_labels), -1),
    )
    return cluster(initial_labels, np.vstack([name_tags, photo_tags]))[0]


def _find_conflicts(
    labels: np.ndarray, photo_labels: np.ndarray, strict_labels: np.ndarray
) -> np.ndarray:
    """Mark the faces whose photo gives their cluster several that are not near-identical."""
    appearances = _encode_rows(labels, photo_labels)
    distinct_rows = np.unique(np.column_stack([appearances, strict_labels]), axis=0)
    return np.asarray(np.bincount(distinct_rows[:, 0])[appearances] > 1)


def _has_distinct_groups(
    vectors: np.ndarray,
    indices: np.ndarray,
    split_labels: np.ndarray,
    photo_labels: np.ndarray,
    threshold: float,
) -> bool:
    """Return whether the two largest parts of a cluster are two people who appear together.

    Args:
        vectors: All faces' unit vectors.
        indices: The cluster's faces.
        split_labels: Each face's cluster if no photo may give one several faces.
        photo_labels: Each face's photo.
        threshold: As in `cluster_album_faces`.
    """
    # Copies of a shot, as in several collages, are no further evidence.
    copy_cosine = interpolate_cosine(threshold, _COPY_FRACTION)
    indices = indices[select_leaders(vectors[indices], copy_cosine)]
    parts = [indices[rows] for rows in group_indices_by_label(split_labels[indices])]
    if len(parts) < 2:
        return False
    first, second = sorted(parts, key=len)[-2:]
    if len(np.intersect1d(photo_labels[first], photo_labels[second])) < _MIN_CORROBORATING_PHOTOS:
        return False
    between_cosine = vectors[first].mean(0) @ vectors[second].mean(0)
    within_cosine = (
        _compute_mean_cosine(vectors[first]) + _compute_mean_cosine(vectors[second])
    ) / 2
    pair_cosine = interpolate_cosine(threshold, _PAIR_FRACTION)
    return bool(between_cosine < min(pair_cosine, _MAX_DISTINCT_COSINE_RATIO * within_cosine))


def _compute_mean_cosine(unit_vectors: np.ndarray) -> float:
    """Return the mean over all pairs of two or more `unit_vectors`."""
    count = len(unit_vectors)
    return float((np.square(unit_vectors.sum(0)).sum() - count) / (count * (count - 1)))


def _confirm_faces(vectors: np.ndarray, other_vectors: np.ndarray, threshold: float) -> np.ndarray:
    """Mark the `vectors` that copy one of `other_vectors`, or that clearly match several."""
    cosines = vectors @ other_vectors.T
    is_confirmed = (cosines > interpolate_cosine(threshold, _COPY_FRACTION)).any(1)
    if len(other_vectors) >= _MIN_CORROBORATING_PHOTOS:
        is_confirmed |= cosines.mean(1) > interpolate_cosine(threshold, _PAIR_FRACTION)
    return np.asarray(is_confirmed)


def _encode_rows(*columns: np.ndarray) -> np.ndarray:
    """Return a label from 0 for each distinct combination of the integer columns' values."""
    return np.unique(np.column_stack(columns), axis=0, return_inverse=True)[1].ravel()
