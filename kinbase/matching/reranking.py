"""Transductive re-ranking, which uses the gallery's embeddings and nothing else."""

from collections.abc import Callable

import numpy as np

from kinbase.matching.identity_space import IdentitySpace
from kinbase.matching.neighbors import find_neighbors
from kinbase.matching.person_graph import PersonGraph
from kinbase.matching.pooling import Identities, estimate_identities
from kinbase.matching.vectors import unit

_DIFFUSION_TEMPERATURE = 0.03
_DIFFUSION_DAMPING = 0.6
_DIFFUSION_STEP_COUNT = 4
_NEIGHBOR_COUNT = 5
_RAW_SCORE_WEIGHT = 0.1
_PRESERVED_TOP_COUNT = 5
_TOP_SCORE_MARGIN = 1e-4


def rerank_gallery(
    score_gallery: Callable[[np.ndarray], np.ndarray],
    gallery: np.ndarray,
    identity_space: IdentitySpace,
) -> np.ndarray:
    """Return re-ranked scores of shape (P, G).

    An image takes the score of its person, which rises if a likely relative of that person scores
    higher. Pooling alone would give all top ranks to one person, so the five images with the
    highest raw scores remain the top five. Their order may change, which improves the mAP.

    Args:
        score_gallery: Maps any N embeddings to their scores against the probes, of shape (P, N).
        gallery: Embeddings of shape (G, D).
        identity_space: The space in which the gallery is clustered.
    """
    raw_scores = score_gallery(gallery)
    if len(gallery) <= _PRESERVED_TOP_COUNT:
        return raw_scores
    clusterings = list(estimate_identities(gallery, identity_space))
    if identity_space.uses_person_graph:
        scores = np.zeros_like(raw_scores)
        for identities in clusterings:
            person_scores = score_gallery(identities.embeddings)
            graph = PersonGraph.from_embeddings(identities.embeddings)
            for row, person_row in zip(scores, person_scores, strict=True):
                diffused_row = _diffuse_scores(person_row, graph) if graph else person_row
                row += diffused_row[identities.person_labels] / len(clusterings)
    else:
        identities = clusterings[len(clusterings) // 2]
        scores = score_gallery(_augment_with_neighbors(identities))[:, identities.person_labels]
    for raw_row, row in zip(raw_scores, scores, strict=True):
        row += _RAW_SCORE_WEIGHT * raw_row
        is_top = _compute_top_mask(raw_row)
        # The smallest sufficient offset keeps the scores of different probes comparable.
        deficit = max(0, row[~is_top].max(initial=-2) - row[is_top].min())
        row[is_top] += deficit + _TOP_SCORE_MARGIN
    return scores


def _diffuse_scores(scores: np.ndarray, graph: PersonGraph) -> np.ndarray:
    """Propagate one probe's scores of the people along `graph`, as in personalised PageRank.

    Likelihoods are propagated and not scores, so a weak neighbour never lowers a strong match.
    """
    max_score = scores.max()
    initial_likelihoods = np.exp((scores.astype(float) - max_score) / _DIFFUSION_TEMPERATURE)
    likelihoods = initial_likelihoods
    for _ in range(_DIFFUSION_STEP_COUNT):
        likelihoods = initial_likelihoods + _DIFFUSION_DAMPING * (graph.transitions @ likelihoods)
    likelihoods = likelihoods.clip(np.finfo(float).tiny)
    return np.asarray(max_score + _DIFFUSION_TEMPERATURE * np.log(likelihoods))


def _compute_top_mask(scores: np.ndarray) -> np.ndarray:
    """Return True for the five best of `scores`. As in a ranking, the earlier one wins a tie."""
    cutoff = np.partition(scores, -_PRESERVED_TOP_COUNT)[-_PRESERVED_TOP_COUNT]
    is_top = np.asarray(scores > cutoff)
    is_top[np.flatnonzero(scores == cutoff)[: _PRESERVED_TOP_COUNT - is_top.sum()]] = True
    return is_top


def _augment_with_neighbors(identities: Identities) -> np.ndarray:
    """Add to each person's embedding the nearest others', as in database-side augmentation.

    A neighbour's weight grows with its similarity and with its number of faces.
    """
    from scipy.sparse import csr_matrix

    embeddings = identities.embeddings
    person_count = len(embeddings)
    neighbor_indices, cosines = find_neighbors(embeddings, _NEIGHBOR_COUNT)
    source_indices = np.arange(person_count)[:, None].repeat(neighbor_indices.shape[1], 1)
    edge_weights = cosines.clip(0) ** 2 * (neighbor_indices != source_indices)
    adjacency = csr_matrix(
        (edge_weights.ravel(), (source_indices.ravel(), neighbor_indices.ravel())),
        shape=(person_count, person_count),
    )
    reliabilities = np.sqrt(identities.face_counts / (identities.face_counts + 2))
    adjacency = (adjacency + adjacency.T).multiply(reliabilities.astype(embeddings.dtype))
    inverse_mean_degree = person_count / max(float(adjacency.sum()), 1e-9)
    return unit(embeddings + adjacency @ embeddings * inverse_mean_degree)
