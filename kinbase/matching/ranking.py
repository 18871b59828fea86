"""Score and rank a gallery against probes that have several images each."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from kinbase.matching.scorers import Scorer

Aggregate = Literal["mean", "max", "mean-embedding"]


def score_probes(
    scorer: Scorer, probes: Sequence[np.ndarray], gallery_features: np.ndarray, aggregate: Aggregate
) -> np.ndarray:
    """Return the scores of P probes against G gallery entries, of shape (P, G).

    Args:
        scorer: The scorer that computed `gallery_features`.
        probes: For each probe, the embeddings of its images.
        gallery_features: Array of shape (G, F).
        aggregate: How a probe's images are combined: by the mean or the maximum of their scores,
            or by scoring their mean embedding.
    """
    if aggregate == "mean-embedding":
        mean_embeddings = np.stack([embeddings.mean(0) for embeddings in probes])
        return scorer.search(scorer.features(mean_embeddings), gallery_features)
    probe_features = [scorer.features(embeddings) for embeddings in probes]
    if aggregate == "mean" and scorer.linear:
        mean_features = np.stack([features.mean(0) for features in probe_features])
        return scorer.search(mean_features, gallery_features)
    image_scores = (scorer.search(features, gallery_features) for features in probe_features)
    if aggregate == "mean":
        return np.stack([scores.mean(0) for scores in image_scores])
    return np.stack([scores.max(0) for scores in image_scores])


def rank_gallery(scores: np.ndarray) -> np.ndarray:
    """Return each probe's gallery indices by descending score. Ties keep the gallery's order."""
    return np.argsort(-scores, axis=1, kind="stable")
