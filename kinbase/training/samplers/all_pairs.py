"""The sampler `all-pairs`: every training pair equally often."""

from typing import override

import numpy as np

from kinbase.training.samplers.typed_pairs import PairSampler, TypedPairs


class AllPairsSampler(PairSampler):
    """Selects every pair of images in each epoch, whatever the size of its family."""

    name = "all-pairs"

    @override
    def count_available_pairs(self) -> int:
        labels = self.pairs.labels
        return 2 * len(labels) if labels.all() else len(labels)

    @override
    def select_pairs(self, rng: np.random.Generator) -> TypedPairs:
        return self.pairs
