"""The sampler `shuffle`: each image once per epoch."""

from typing import override

import numpy as np

from kinbase.training.data.training_set import TrainingSet
from kinbase.training.recipe import Section
from kinbase.training.samplers import Sampler


class ShuffleSampler(Sampler):
    """Splits a random permutation of the images into full batches."""

    name = "shuffle"
    needs_families = False

    def __init__(self, data: TrainingSet, batch_size: int, options: Section) -> None:
        self._image_count = len(data.paths)
        self._batch_size = min(batch_size, self._image_count)

    @override
    def __len__(self) -> int:
        # A final partial batch is dropped, because its BatchNorm statistics would be noisy.
        return self._image_count // self._batch_size

    @override
    def epoch(self, rng: np.random.Generator) -> np.ndarray:
        permutation = rng.permutation(self._image_count)
        return permutation[: len(self) * self._batch_size].reshape(len(self), -1)
