"""Cross-validation folds that share no family."""

import random
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kinbase.data.tree import DatasetTree
from kinbase.data.trials.lists import TrialList
from kinbase.errors import ArgumentError, format_option


def sample_in_folds(
    sample: Callable[[DatasetTree, int], TrialList],
    tree: DatasetTree,
    count: int,
    fold_count: int,
    seed: int,
) -> TrialList:
    """Partition the families into folds at random, and sample each fold from its own families.

    Args:
        sample: Takes a tree and a number of trials, and returns labelled trials.
        tree: The families.
        count: The number of trials in all folds together. Each fold gets an even number.
        fold_count: The number of folds, which are numbered from 1.
        seed: The random seed of the partition.
    """
    max_fold_count = min(len(tree.families), count) // 2
    if not 2 <= fold_count <= max_fold_count:
        raise ArgumentError(
            f"{format_option('folds')} must be between 2 and {max_fold_count}, since each fold "
            f"needs two families and two rows; got {fold_count}."
        )
    shuffled_families = random.Random(seed).sample(tree.families, len(tree.families))
    folds = []
    for fold_index in range(fold_count):
        fold_tree = replace(tree, families=shuffled_families[fold_index::fold_count])
        positive_count = len(range(fold_index, count // 2, fold_count))
        folds.append(sample(fold_tree, 2 * positive_count))
    trial_list = join_as_folds(folds)
    return replace(trial_list, index=np.arange(len(trial_list)))


def join_as_folds(parts: list[TrialList]) -> TrialList:
    """Concatenate `parts`, as the folds 1, 2 and so on."""
    types = [part.types for part in parts if part.types is not None]
    return TrialList(
        source=parts[0].source,
        entries=[entry for part in parts for entry in part.entries],
        index=np.concatenate([part.index for part in parts]),
        labels=np.concatenate([part.require_labels() for part in parts]),
        types=np.concatenate(types) if types else None,
        folds=np.repeat(np.arange(1, len(parts) + 1), [len(part) for part in parts]),
    )
