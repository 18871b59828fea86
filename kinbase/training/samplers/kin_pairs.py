"""The sampler `kin-pairs`: a batch of kin pairs, each from another family."""

from typing import override

import numpy as np
from pydantic import Field

from kinbase.errors import InsufficientDataError
from kinbase.matching.scorers.fusion import CASCADE_RELATIONS
from kinbase.matching.vectors import group_indices_by_label
from kinbase.training.data.training_set import TrainingSet
from kinbase.training.recipe import Section
from kinbase.training.samplers import PairBatch, Sampler


class KinPairsSampler(Sampler):
    """Samples distinct families uniformly, and then one of each family's kin pairs of images."""

    name = "kin-pairs"
    gives_pairs = True

    class Options(Section):
        steps_per_epoch: int = Field(default=50, ge=1)

    def __init__(self, data: TrainingSet, batch_size: int, options: Options) -> None:
        assert data.pairs is not None
        is_kin = data.pairs.labels == 1
        self._image_pairs = data.pairs.rows[is_kin]
        is_relation = data.pairs.types[is_kin, None] == CASCADE_RELATIONS
        self._relation_indices = np.where(is_relation.any(1), is_relation.argmax(1), -1)
        self._family_pairs = group_indices_by_label(data.families[self._image_pairs[:, 0]])
        if len(self._family_pairs) < 2:
            raise InsufficientDataError("Fewer than two training families have kin pairs.")
        self._pairs_per_batch = min(max(2, batch_size // 2), len(self._family_pairs))
        self._step_count = options.steps_per_epoch

    @override
    def __len__(self) -> int:
        return self._step_count

    @override
    def epoch(self, rng: np.random.Generator) -> list[PairBatch]:
        return [self._sample_batch(rng) for _ in range(len(self))]

    def _sample_batch(self, rng: np.random.Generator) -> PairBatch:
        families = rng.choice(len(self._family_pairs), self._pairs_per_batch, replace=False)
        indices = np.array([rng.choice(self._family_pairs[family]) for family in families])
        rows = self._image_pairs[indices].T.ravel()
        return PairBatch(rows, self._relation_indices[indices], np.ones_like(indices))
