"""Average precision (AP) of a ranking, in RFIW's definition and in the standard one."""

import numpy as np


def compute_average_precisions(hits: np.ndarray) -> tuple[float, float]:
    """Compute both definitions of AP for one ranking.

    The standard AP is the mean precision at each hit. RFIW's organisers use the trapezoidal rule,
    which averages that with the precision just before the hit, and is therefore lower.

    Args:
        hits: Whether each ranked item is relevant, best-ranked first. Shape (N,).

    Returns:
        RFIW's AP and the standard AP. Both are 0 for a ranking without hits.
    """
    hit_indices = np.flatnonzero(hits)
    if not len(hit_indices):
        return 0.0, 0.0
    earlier_hit_counts = np.arange(len(hit_indices))
    precision_at_hit = (earlier_hit_counts + 1) / (hit_indices + 1)
    precision_before_hit = np.where(
        hit_indices == 0, 1.0, earlier_hit_counts / np.maximum(hit_indices, 1)
    )
    rfiw_ap = (precision_at_hit + precision_before_hit).mean() / 2
    return float(rfiw_ap), float(precision_at_hit.mean())
