"""The standard deviation that every result reports, between seeds and between folds."""

from collections.abc import Sequence

import numpy as np


def compute_sample_deviation(values: Sequence[float] | np.ndarray) -> float:
    """Return the sample standard deviation of two or more `values`, with the divisor n − 1."""
    return float(np.std(values, ddof=1))
