"""The base class of the samplers of typed pairs: negative sampling and batch layout."""

from abc import abstractmethod
from typing import Literal, NamedTuple, override

import numpy as np
from pydantic import Field

from kinbase.errors import InsufficientDataError
from kinbase.matching.scorers.fusion import CASCADE_RELATIONS, SYMMETRIC_RELATIONS
from kinbase.matching.vectors import group_indices_by_label
from kinbase.training.data.training_set import TrainingSet
from kinbase.training.recipe import Section
from kinbase.training.samplers import PairBatch, Sampler

type RelationType = Literal["bb", "ss", "sibs", "fd", "fs", "md", "ms"]

_IS_SYMMETRIC = np.isin(CASCADE_RELATIONS, SYMMETRIC_RELATIONS)


class TypedPairs(NamedTuple):
    """Pairs of training images.

    Attributes:
        image_indices: Indices in the training set, with shape (N, 2).
        relation_indices: Each pair's index in `CASCADE_RELATIONS`.
        labels: 1 for kin and 0 for non-kin.
    """

    image_indices: np.ndarray
    relation_indices: np.ndarray
    labels: np.ndarray


class PairSampler(Sampler):
    """Batches the pairs that a subclass selects. If all are kin, it adds a negative for each.

    Attributes:
        training_set: The training images.
        pairs: The training pairs whose type is in `options.relations`.
    """

    gives_pairs = True

    class Options(Section):
        relations: list[RelationType] = Field(default=[*CASCADE_RELATIONS], min_length=1)  # type: ignore[list-item]
        pairs_per_epoch: int | None = Field(default=None, ge=2)

    def __init__(self, data: TrainingSet, batch_size: int, options: Options) -> None:
        assert data.pairs is not None
        is_selected = np.isin(data.pairs.types, options.relations)
        self.training_set = data
        self.pairs = TypedPairs(
            image_indices=data.pairs.rows[is_selected],
            relation_indices=(data.pairs.types[is_selected, None] == CASCADE_RELATIONS).argmax(1),
            labels=data.pairs.labels[is_selected],
        )
        kin_families = data.families[self.pairs.image_indices[self.pairs.labels == 1, 0]]
        if len(np.unique(kin_families)) < 2:
            raise InsufficientDataError(
                "Fewer than two training families have kin pairs of the types "
                f"{', '.join(options.relations)}: check the list's `ptype` column, or mid.csv."
            )
        self._max_pairs_per_epoch = options.pairs_per_epoch
        self._pairs_per_batch = max(1, batch_size // 2)

    @abstractmethod
    def count_available_pairs(self) -> int:
        """Return the number of pairs in an epoch without a limit, including added negatives."""

    @abstractmethod
    def select_pairs(self, rng: np.random.Generator) -> TypedPairs:
        """Return the pairs of one epoch, before negatives are added."""

    @override
    def __len__(self) -> int:
        pair_count = self.count_available_pairs()
        pair_count = min(pair_count, self._max_pairs_per_epoch or pair_count)
        return max(1, pair_count // self._pairs_per_batch)

    @override
    def epoch(self, rng: np.random.Generator) -> list[PairBatch]:
        image_indices, relation_indices, labels = self.select_pairs(rng)
        if labels.all():
            negatives = self._sample_negatives(image_indices, relation_indices, rng)
            image_indices = np.concatenate([image_indices, negatives])
            relation_indices = np.tile(relation_indices, 2)
            labels = np.concatenate([labels, np.zeros_like(labels)])
        is_swapped = _IS_SYMMETRIC[relation_indices] & (rng.random(len(labels)) < 0.5)
        image_indices = np.where(is_swapped[:, None], image_indices[:, ::-1], image_indices)
        permutation = rng.permutation(len(labels))[: len(self) * self._pairs_per_batch]
        return [
            PairBatch(image_indices[indices].T.ravel(), relation_indices[indices], labels[indices])
            for indices in np.split(permutation, len(self))
        ]

    def _sample_negatives(
        self, positives: np.ndarray, relation_indices: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Replace each right image by that of another family's pair, by rejection sampling.

        The new image comes from a pair of the same relation, unless only one family has those.
        """
        families = self.training_set.families
        negatives = positives.copy()
        for pending in group_indices_by_label(relation_indices):
            candidates = positives[pending, 1]
            if len(np.unique(families[candidates])) < 2:
                candidates = positives[:, 1]
            while True:
                is_related = families[negatives[pending, 0]] == families[negatives[pending, 1]]
                pending = pending[is_related]
                if not len(pending):
                    break
                negatives[pending, 1] = rng.choice(candidates, len(pending))
        return negatives
