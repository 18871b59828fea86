"""`nearest`: exact nearest-neighbour search among embeddings."""

import numpy as np

from kinbase.api.validation import validate_arguments
from kinbase.matching.neighbors import find_top_matches


@validate_arguments
def nearest(probes: np.ndarray, gallery: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Find each probe's nearest gallery embeddings by cosine similarity, exactly.

    Args:
        probes: N×D embeddings.
        gallery: M×D embeddings. They are read in blocks, so they may be a memory-mapped file.
        top: The number of neighbours to find for each probe.

    Returns:
        The gallery indices and the cosine similarities, best first, as two N×`top` arrays.
    """
    return find_top_matches(probes, gallery, top)
