"""Sample the probes and the gallery of family classification, by FIW's protocol."""

import random

import numpy as np

from kinbase.data.tree import DatasetTree
from kinbase.data.trials.lists import RetrievalList
from kinbase.errors import (
    ArgumentError,
    InsufficientDataError,
    format_option,
    format_truncated_list,
)
from kinbase.progress import logger

_MIN_MEMBER_COUNT = 5

type _Row = tuple[str, str, int]  # an image, its family and its fold


def sample_family_lists(
    tree: DatasetTree, seed: int, fold_count: int | None
) -> tuple[RetrievalList, RetrievalList]:
    """In each fold, withhold another member of every family that has five members or more.

    Args:
        tree: The families.
        seed: The random seed.
        fold_count: The number of folds. None gives the first fold, without a `fold` column.

    Returns:
        The probes, which are the withheld members' images, and the gallery, which has all other
        images of those families once for each fold.
    """
    if fold_count is not None and not 2 <= fold_count <= _MIN_MEMBER_COUNT:
        raise ArgumentError(
            f"{format_option('folds')} must be from 2 to {_MIN_MEMBER_COUNT}; got {fold_count}."
        )
    families = [family for family in tree.families if len(family.members) >= _MIN_MEMBER_COUNT]
    if len(families) < 2:
        raise InsufficientDataError(
            f"Family classification needs two families with images of {_MIN_MEMBER_COUNT} members "
            f"each; {tree.root} has {len(families)}."
        )
    if small_families := [family.name for family in tree.families if family not in families]:
        logger.warning(
            "Skipped families with fewer than %d members: %s.",
            _MIN_MEMBER_COUNT,
            format_truncated_list(small_families),
        )

    rng = random.Random(seed)
    probes: list[_Row] = []
    gallery: list[_Row] = []
    for family in families:
        withheld_members = rng.sample(sorted(family.members), _MIN_MEMBER_COUNT)[: fold_count or 1]
        for fold, withheld_member in enumerate(withheld_members, 1):
            for member, images in family.members.items():
                rows = probes if member == withheld_member else gallery
                rows += [(image, family.name, fold) for image in images]
    return (
        _build_list("the sampled probes", probes, has_folds=fold_count is not None),
        _build_list("the sampled gallery", gallery, has_folds=fold_count is not None),
    )


def _build_list(source: str, rows: list[_Row], has_folds: bool) -> RetrievalList:
    paths, families, folds = zip(*sorted(rows, key=lambda row: row[2]), strict=True)
    return RetrievalList(
        source=source,
        paths=[*paths],
        index=np.arange(len(rows)),
        families=[*families],
        folds=np.array(folds) if has_folds else None,
    )
