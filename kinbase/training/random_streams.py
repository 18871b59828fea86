"""Independent random streams, each determined by the seed, a purpose and a counter."""

from enum import IntEnum

import numpy as np


class RandomStream(IntEnum):
    """The purpose of a stream. The values are part of its seed, so they must not change."""

    BATCH_NORM_AND_COHORT_SAMPLES = 0
    EPOCH_BATCHES = 1
    TRAINING_STEP = 2
    VIEW_SELECTION = 3
    VIEW_AUGMENTATION = 4


def create_rng(seed: int, stream: RandomStream, counter: int = 0) -> np.random.Generator:
    """Return the generator of `stream` for the epoch, step or view with index `counter`."""
    return np.random.default_rng([seed, stream, counter])
