"""The sampler `adaptive`: Dahan and Keller's adaptive sampling, which balances families."""

import math
from functools import cached_property
from typing import NamedTuple, override

import numpy as np

from kinbase.matching.vectors import group_indices_by_label
from kinbase.training.samplers.typed_pairs import PairSampler, TypedPairs


class _FamilyQuota(NamedTuple):
    member_pairs: np.ndarray  # rows of (left member, right member, relation index)
    pair_count: int  # in each epoch


class AdaptiveSampler(PairSampler):
    """Limits each family to the median family's number of kin pairs.

    A family's pairs of members are used in rotation, and so are each member's images.
    """

    name = "adaptive"

    @override
    def count_available_pairs(self) -> int:
        return 2 * sum(quota.pair_count for quota in self._family_quotas)

    @override
    def select_pairs(self, rng: np.random.Generator) -> TypedPairs:
        member_pairs = np.concatenate(
            [
                np.resize(rng.permutation(quota.member_pairs), (quota.pair_count, 3))
                for quota in self._family_quotas
            ]
        )
        image_indices = self._assign_images(member_pairs[:, :2].ravel(), rng)
        labels = np.ones(len(member_pairs), int)
        return TypedPairs(image_indices.reshape(-1, 2), member_pairs[:, 2], labels)

    @cached_property
    def _family_quotas(self) -> list[_FamilyQuota]:
        is_kin = self.pairs.labels == 1
        image_pairs = self.pairs.image_indices[is_kin]
        member_pairs = np.column_stack(
            [self.training_set.members[image_pairs], self.pairs.relation_indices[is_kin]]
        )
        family_groups = group_indices_by_label(self.training_set.families[image_pairs[:, 0]])
        max_pair_count = int(np.median([len(indices) for indices in family_groups]))
        return [
            _FamilyQuota(
                np.unique(member_pairs[indices], axis=0), min(len(indices), max_pair_count)
            )
            for indices in family_groups
        ]

    def _assign_images(self, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return an image for each element of `members`, from that member's cyclic buffer."""
        member_images = self.training_set.group_images_by_member()
        image_indices = np.empty_like(members)
        for occurrences in group_indices_by_label(members):
            images = member_images[members[occurrences[0]]]
            cycle_count = math.ceil(len(occurrences) / len(images))
            # Each cycle is reshuffled, or two buffers of equal length would repeat their pairs.
            cycles = rng.permuted(np.tile(images, (cycle_count, 1)), axis=1)
            image_indices[occurrences] = cycles.ravel()[: len(occurrences)]
        return image_indices
