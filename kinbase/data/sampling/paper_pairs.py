"""The validation pairs of Shadrikov's RFIW 2020 paper, which weight all families equally."""

import random

import numpy as np

from kinbase.data.tree import DatasetTree
from kinbase.data.trials.lists import TrialList
from kinbase.errors import InsufficientDataError


def sample_paper_pairs(tree: DatasetTree, count: int, seed: int) -> TrialList:
    """Sample `count` pairs: for each anchor image, a positive and then a negative.

    As in the paper, spouses count as kin, and both faces may come from the same photo.
    """
    rng = random.Random(seed)
    families = [list(family.members.values()) for family in tree.families]
    anchor_family_indices = [index for index, members in enumerate(families) if len(members) > 1]
    if len(families) < 2:
        raise InsufficientDataError(f"Pairs need two families; {tree.root} has {len(families)}.")
    if not anchor_family_indices:
        raise InsufficientDataError(
            f"Pairs need a family with images of two members; {tree.root} has none."
        )
    entries: list[tuple[str, ...]] = []
    while len(entries) < count:
        family_index = rng.choice(anchor_family_indices)
        other_family_index = (family_index + rng.randrange(1, len(families))) % len(families)
        anchor_images, positive_images = rng.sample(families[family_index], 2)
        anchor = rng.choice(anchor_images)
        positive = rng.choice(positive_images)
        negative_images = rng.choice(families[other_family_index])
        negative = rng.choice(negative_images)
        entries += [(anchor, positive), (anchor, negative)]
    index = np.arange(count)
    return TrialList("the sampled pairs", entries[:count], index, labels=1 - index % 2)
