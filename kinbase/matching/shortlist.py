"""Re-rank each probe's best gallery entries with a scorer that is too slow for all of them."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from kinbase.matching.ranking import Aggregate, rank_gallery
from kinbase.matching.vectors import NO_FACE_SCORE

_SHORTLIST_MARGIN = 1e-3


def rescore_shortlists(
    scores: np.ndarray,
    probe_groups: Sequence[Sequence[int]],
    gallery_groups: Sequence[Sequence[int]],
    score_pairs: Callable[[np.ndarray], np.ndarray],
    *,
    shortlist_size: int,
    aggregate: Aggregate,
) -> np.ndarray:
    """Return new scores for each probe's shortlist. The other entries keep their order, below -1.

    Args:
        scores: The scores that select the shortlists, of shape (P, G).
        probe_groups: The image indices of each probe.
        gallery_groups: The image indices of each gallery entry, whose scores are averaged.
        score_pairs: Maps image indices of shape (R, 2) to R scores from -1 to 1.
        shortlist_size: The number of entries to score again for each probe.
        aggregate: "max" takes a probe's best image, and any other value the mean of its scores.
    """
    entries = [
        (probe_index, gallery_index)
        for probe_index, row in enumerate(scores)
        for gallery_index in rank_gallery(row[None])[0, :shortlist_size].tolist()
    ]
    pair_blocks = [
        [*itertools.product(probe_groups[probe_index], gallery_groups[gallery_index])]
        for probe_index, gallery_index in entries
    ]
    pair_scores = score_pairs(np.array([*itertools.chain(*pair_blocks)]))
    score_blocks = np.split(pair_scores, np.cumsum([*map(len, pair_blocks)])[:-1])

    new_scores = scores - (scores.max() - NO_FACE_SCORE + _SHORTLIST_MARGIN)
    for (probe_index, gallery_index), block in zip(entries, score_blocks, strict=True):
        image_scores = block.reshape(len(probe_groups[probe_index]), -1).mean(1)
        score = image_scores.max() if aggregate == "max" else image_scores.mean()
        new_scores[probe_index, gallery_index] = score
    return np.asarray(new_scores)
