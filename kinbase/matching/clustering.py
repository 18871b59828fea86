"""Average-linkage agglomerative clustering on a nearest-neighbour graph.

Edges are arrays of cluster labels of shape (2, E). A cluster is represented by the mean of its unit
vectors, so the dot product of two means is the clusters' average linkage.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from kinbase.matching.neighbors import find_neighbors
from kinbase.matching.vectors import split_into_chunks, sum_by_label, unit

_NEIGHBOR_COUNT = 16
_EDGES_PER_CHUNK = 1024
# Neighbours are searched again once the cluster count falls to this fraction of the last search's.
_SEARCH_AGAIN_FRACTION = 0.7


class Linkage(Protocol):
    """A replacement for the mean cosine of two clusters.

    Attributes:
        features: Array of shape (N, K), which is averaged over each cluster.
        min_cosine: The mean cosine at or below which two clusters are not compared again.
    """

    features: np.ndarray
    min_cosine: float

    def compute(self, means: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Link E pairs of clusters.

        Args:
            means: Of shape (2, E, D + K): the mean unit vector, followed by the mean features.
            sizes: The numbers of faces, of shape (2, E).
        """


def cluster_faces(
    vectors: np.ndarray,
    thresholds: Sequence[float],
    initial_labels: np.ndarray | None = None,
    exclusion_tags: np.ndarray | None = None,
    linkage: Linkage | None = None,
) -> list[np.ndarray]:
    """Cluster faces by identity, in memory that is linear in the number of faces.

    Two clusters merge while their linkage is above the threshold. All reciprocal nearest
    neighbours merge in one step. For the mean cosine, that equals merging them in turn.

    Args:
        vectors: Array of shape (N, D).
        thresholds: Linkages in descending order.
        initial_labels: Clusters to start from, numbered from 0. None starts from single faces.
        exclusion_tags: Rows of (face index, integer tag). Clusters that share a tag never merge.
        linkage: None for the mean cosine.

    Returns:
        For each threshold, the cluster label of each face, numbered from 0.
    """
    min_cosine = linkage.min_cosine if linkage else thresholds[-1]
    means = unit(vectors.astype(np.float32, copy=False))
    vector_size = means.shape[1]
    if linkage:
        means = np.hstack([means, linkage.features], dtype=np.float32)
    sizes = np.ones(len(vectors), np.float32)
    labels = np.arange(len(vectors))
    if initial_labels is not None:
        labels = initial_labels
        means, sizes = _merge_clusters(means, sizes, initial_labels)
    edges = _find_edges(means[:, :vector_size], min_cosine)
    count_at_last_search = len(means)

    labels_by_threshold: list[np.ndarray] = []
    while len(labels_by_threshold) < len(thresholds):
        edges = _deduplicate_edges(edges, len(means))
        if exclusion_tags is not None:
            tagged_faces, tags = exclusion_tags.T
            edges = _drop_excluded_edges(edges, labels[tagged_faces], tags, len(means))
        linkages = _compute_cosines(edges, means[:, :vector_size])
        # A merged cluster's mean cosine with another never exceeds that of both its parts.
        edges = edges[:, linkages > min_cosine]
        linkages = linkages[linkages > min_cosine]
        if linkage:
            chunks = split_into_chunks(edges, _EDGES_PER_CHUNK, axis=1)
            linkages = np.concatenate(
                [linkage.compute(means[chunk], sizes[chunk]) for chunk in chunks]
            )
        mergeable_count = np.count_nonzero(linkages > thresholds[len(labels_by_threshold)])
        mergeable_edges = edges[:, np.argsort(-linkages, kind="stable")[:mergeable_count]]
        if mergeable_edges.size:
            new_labels = _pair_reciprocal_neighbors(mergeable_edges, len(means))
            means, sizes = _merge_clusters(means, sizes, new_labels)
            labels = new_labels[labels]
            edges = new_labels[edges]
        elif (
            sizes.max() > _NEIGHBOR_COUNT
            and len(means) < _SEARCH_AGAIN_FRACTION * count_at_last_search
        ):
            # In a burst of near-identical shots, all neighbours of a shot are in the same burst,
            # so the merged cluster has no outgoing edge.
            edges = np.hstack([edges, _find_edges(means[:, :vector_size], min_cosine)])
            count_at_last_search = len(means)
        else:
            labels_by_threshold.append(labels)
    return labels_by_threshold


def _find_edges(means: np.ndarray, min_cosine: float) -> np.ndarray:
    neighbor_indices, cosines = find_neighbors(means, _NEIGHBOR_COUNT)
    source_indices, ranks = np.nonzero(cosines > min_cosine)
    return np.stack([source_indices, neighbor_indices[source_indices, ranks]])


def _deduplicate_edges(edges: np.ndarray, cluster_count: int) -> np.ndarray:
    """Return each undirected edge once, without self-loops."""
    lower_labels, higher_labels = np.sort(edges[:, edges[0] != edges[1]], 0)
    edge_keys = np.unique(lower_labels * cluster_count + higher_labels)
    return np.stack(np.divmod(edge_keys, cluster_count))


def _drop_excluded_edges(
    edges: np.ndarray, tagged_clusters: np.ndarray, tags: np.ndarray, cluster_count: int
) -> np.ndarray:
    """Return the edges whose two clusters share no tag."""
    from scipy.sparse import csr_matrix

    cluster_tags = csr_matrix(
        (np.ones(len(tags), np.float32), (tagged_clusters, tags)),
        shape=(cluster_count, tags.max() + 1),
    )
    shared_tag_counts = cluster_tags[edges[0]].multiply(cluster_tags[edges[1]]).getnnz(1)
    return edges[:, shared_tag_counts == 0]


def _compute_cosines(edges: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return the mean cosine of each edge's two clusters."""
    return np.concatenate(
        [
            np.einsum("nd,nd->n", means[first_labels], means[second_labels])
            for first_labels, second_labels in split_into_chunks(edges, _EDGES_PER_CHUNK, axis=1)
        ]
    )


def _pair_reciprocal_neighbors(ranked_edges: np.ndarray, cluster_count: int) -> np.ndarray:
    """Return each cluster's new label, after contracting each edge that is best for both ends."""
    endpoints, first_occurrences = np.unique(ranked_edges.T.ravel(), return_index=True)
    best_edge_indices = np.zeros(cluster_count, int)
    best_edge_indices[endpoints] = first_occurrences // 2
    is_reciprocal = (best_edge_indices[ranked_edges] == np.arange(ranked_edges.shape[1])).all(0)
    surviving_labels, absorbed_labels = ranked_edges[:, is_reciprocal]
    target_labels = np.arange(cluster_count)
    target_labels[absorbed_labels] = surviving_labels
    return np.unique(target_labels, return_inverse=True)[1]


def _merge_clusters(
    means: np.ndarray, sizes: np.ndarray, new_labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and sizes of the clusters that `new_labels` forms."""
    merged_means = sum_by_label(means, new_labels, sizes)
    merged_sizes = np.bincount(new_labels, sizes)
    merged_means /= merged_sizes[:, None]
    return merged_means, merged_sizes.astype(np.float32)
