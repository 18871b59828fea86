"""A sampler chooses the batches of each epoch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np

from kinbase.training.data.training_set import TrainingSet
from kinbase.training.recipe import Section


@dataclass(frozen=True)
class Batch:
    """A batch of images. `rows` contains their indices in the training set."""

    rows: np.ndarray


@dataclass(frozen=True)
class PairBatch(Batch):
    """A batch of typed pairs. `rows` contains all left images, and then all right images.

    Attributes:
        relations: Each pair's index in `kinbase.matching.scorers.fusion.CASCADE_RELATIONS`, or -1
            for another or an unknown type.
        kin: Each pair's label: 1 for kin and 0 for non-kin.
    """

    relations: np.ndarray
    kin: np.ndarray


class Sampler(ABC):
    """The base class of samplers. A subclass is constructed with `(data, batch_size, options)`.

    `data` is the `TrainingSet`, and `options` is an instance of `Options`.

    Attributes:
        name: The value of `sampler.name` that selects the class.
        Options: The schema of the other keys under `sampler`.
        needs_families: False if one directory for each person is sufficient.
        gives_pairs: True if `epoch` yields `PairBatch` objects. `data.pairs` is then set.
    """

    name: ClassVar[str]
    Options: ClassVar[type[Section]] = Section
    needs_families: ClassVar[bool] = True
    gives_pairs: ClassVar[bool] = False

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of batches in an epoch."""

    @abstractmethod
    def epoch(self, rng: np.random.Generator) -> Iterable[Batch | np.ndarray]:
        """Return `len(self)` batches, each a `Batch` or an array of image indices."""

    def batches(self, rng: np.random.Generator) -> list[Batch]:
        """Return the result of `epoch`, with each array wrapped in a `Batch`."""
        return [
            batch if isinstance(batch, Batch) else Batch(np.asarray(batch))
            for batch in self.epoch(rng)
        ]


class SamplerAdapter(Sampler):
    """Adapts a class that has a sampler's constructor, `__len__` and `epoch`, but not its base."""

    wrapped_class: ClassVar[Any]

    def __init__(self, data: TrainingSet, batch_size: int, options: Section) -> None:
        self._sampler = self.wrapped_class(data, batch_size, options)

    @override
    def __len__(self) -> int:
        return len(self._sampler)

    @override
    def epoch(self, rng: np.random.Generator) -> Any:
        return self._sampler.epoch(rng)
