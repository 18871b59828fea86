"""Exact nearest-neighbour search by cosine similarity, in bounded memory."""

from typing import NamedTuple

import numpy as np

from kinbase.concurrency import prefetch_map
from kinbase.errors import ArgumentError
from kinbase.matching.vectors import split_into_chunks, unit

_GALLERY_BLOCK_SIZE = 8192
_PROBES_PER_CHUNK = 1024


class _Candidates(NamedTuple):
    """Parallel arrays of (probe, gallery entry) pairs that may be among the top matches."""

    probe_indices: np.ndarray
    gallery_indices: np.ndarray
    cosines: np.ndarray


def find_top_matches(
    probes: np.ndarray, gallery: np.ndarray, top: int
) -> tuple[np.ndarray, np.ndarray]:
    """Find each probe's nearest gallery entries.

    Args:
        probes: Array of shape (P, D).
        gallery: Array of shape (G, D). It is read in blocks, so it may be memory-mapped.
        top: The number of matches per probe. It is capped at G.

    Returns:
        The gallery indices and the cosines, each of shape (P, top), by descending cosine.

    Raises:
        ArgumentError: An array is empty, misshapen, not numeric or not finite, or `top` is below 1.
    """
    _check_arguments(probes, gallery, top)
    matches = [
        _search_gallery(chunk, gallery, top)
        for chunk in split_into_chunks(probes, _PROBES_PER_CHUNK)
    ]
    indices, cosines = map(np.concatenate, zip(*matches, strict=True))
    return indices, cosines


def find_neighbors(vectors: np.ndarray, neighbor_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and cosines of each vector itself and its `neighbor_count` nearest."""
    return find_top_matches(vectors, vectors, neighbor_count + 1)


def _search_gallery(
    probes: np.ndarray, gallery: np.ndarray, top: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `find_top_matches` for one chunk of the probes."""
    unit_probes = unit(probes.astype(np.float32))
    _check_finite("probes", unit_probes)
    probe_count = len(unit_probes)
    top = min(top, len(gallery))
    block_size = max(top, _GALLERY_BLOCK_SIZE)
    max_pending_count = 2 * top * probe_count
    cutoffs = np.full(probe_count, -np.inf, np.float32)  # each probe's lowest top cosine so far

    def find_candidates(start: int) -> _Candidates:
        block = np.asarray(gallery[start : start + block_size], np.float32)
        norms = np.sqrt(np.einsum("nd,nd->n", block, block)).clip(1e-30)
        _check_finite("gallery", norms)
        cosines = block @ unit_probes.T
        cosines *= (1 / norms)[:, None]
        is_candidate = cosines > cutoffs
        if np.count_nonzero(is_candidate) > max_pending_count:
            is_candidate &= cosines >= np.partition(cosines, -top, 0)[-top]
        flat_indices = np.flatnonzero(is_candidate)
        block_indices, probe_indices = np.divmod(flat_indices, probe_count)
        return _Candidates(probe_indices, start + block_indices, cosines.ravel()[flat_indices])

    # Few cosines exceed the cutoffs, so candidates are buffered and merged only occasionally.
    pending = []
    starts = range(0, len(gallery), block_size)
    for start, candidates in zip(starts, prefetch_map(find_candidates, starts), strict=True):
        pending.append(candidates)
        pending_count = sum(len(part.cosines) for part in pending)
        if start in (0, starts[-1]) or pending_count > max_pending_count:
            top_matches = _merge_candidates(pending, probe_count, top)
            pending = [top_matches]
            cutoffs = top_matches.cosines[top - 1 :: top].copy()
    return top_matches.gallery_indices.reshape(-1, top), top_matches.cosines.reshape(-1, top)


def _merge_candidates(parts: list[_Candidates], probe_count: int, top: int) -> _Candidates:
    """Keep `top` candidates per probe, sorted by probe and then by descending cosine."""
    merged = _Candidates(*map(np.concatenate, zip(*parts, strict=True)))
    order = np.lexsort((-merged.cosines, merged.probe_indices))
    probe_starts = np.searchsorted(merged.probe_indices[order], np.arange(probe_count))
    top_indices = order[probe_starts[:, None] + np.arange(top)].ravel()
    return _Candidates(*(column[top_indices] for column in merged))


def _check_arguments(probes: np.ndarray, gallery: np.ndarray, top: int) -> None:
    if top < 1:
        raise ArgumentError(f"`top` must be at least 1; got {top}.")
    for name, array in (("probes", probes), ("gallery", gallery)):
        if array.ndim != 2:
            raise ArgumentError(f"`{name}` must have shape (N, D); got {array.shape}.")
        if array.dtype.kind not in "fiu":
            raise ArgumentError(f"`{name}` must hold real numbers; got dtype {array.dtype}.")
        if not array.size:
            raise ArgumentError(f"`{name}` must not be empty; got shape {array.shape}.")
    if probes.shape[1] != gallery.shape[1]:
        raise ArgumentError(
            "`probes` and `gallery` must have the same embedding size; "
            f"got {probes.shape[1]} and {gallery.shape[1]}."
        )


def _check_finite(name: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise ArgumentError(f"The embeddings in `{name}` must be finite; got NaN or infinity.")
