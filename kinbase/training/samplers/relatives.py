"""The sampler `relatives`: two relatives from each of many families in a batch."""

from typing import override

import numpy as np

from kinbase.training.data.training_set import TrainingSet
from kinbase.training.recipe import Section
from kinbase.training.samplers import Sampler


class RelativesSampler(Sampler):
    """Samples families in proportion to their image counts, then members and images uniformly."""

    name = "relatives"

    def __init__(self, data: TrainingSet, batch_size: int, options: Section) -> None:
        self._member_images = data.group_images_by_member()
        self._family_relatives = data.relatives()
        first_images = [self._member_images[pairs[0, 0]][0] for pairs in self._family_relatives]
        family_labels = data.families[first_images]
        self._family_image_counts = np.bincount(data.families)[family_labels]
        self._families_per_batch = min(batch_size // 2, len(family_labels))

    @override
    def __len__(self) -> int:
        return max(1, int(self._family_image_counts.sum()) // (2 * self._families_per_batch))

    @override
    def epoch(self, rng: np.random.Generator) -> list[np.ndarray]:
        return [self._sample_batch(rng) for _ in range(len(self))]

    def _sample_batch(self, rng: np.random.Generator) -> np.ndarray:
        probabilities = self._family_image_counts / self._family_image_counts.sum()
        family_indices = rng.choice(
            len(probabilities), self._families_per_batch, replace=False, p=probabilities
        )
        member_pairs = [rng.choice(self._family_relatives[index]) for index in family_indices]
        members = np.concatenate(member_pairs)
        return np.array([rng.choice(self._member_images[member]) for member in members])
