"""Sample typed, balanced pairs or triplets of blood relatives from each family's `mid.csv`."""

import random
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kinbase.data.face_table import FaceTable
from kinbase.data.relations import RelationCode, Relations
from kinbase.data.tree import DatasetTree
from kinbase.data.trials.lists import TrialList
from kinbase.errors import InsufficientDataError

type _Entry = tuple[str, ...]
type _RelativeGroup = list[list[str]]  # the image paths of each member of a pair or triplet

_MAX_ATTEMPTS_PER_TRIAL = 20


def sample_kin_trials(tree: DatasetTree, count: int, seed: int, triplets: bool) -> TrialList:
    """Sample distinct trials, balanced across relation types and between kin and non-kin.

    Every family has the same weight. The last face of a kin trial never comes from the same photo
    as another face in it.

    Args:
        tree: The families.
        count: The maximum number of trials. Small families may yield fewer.
        seed: The random seed.
        triplets: Whether to sample father, mother and child triplets instead of pairs.
    """
    rng = random.Random(seed)
    groups_by_type = _collect_relative_groups(tree, triplets)
    # A negative needs a second family with the same relation type.
    relation_types = sorted(name for name, families in groups_by_type.items() if len(families) > 1)
    trials = []
    for type_index, relation_type in enumerate(relation_types):
        positive_count = len(range(type_index, count // 2, len(relation_types)))
        families = list(groups_by_type[relation_type].values())
        negative_by_positive = _sample_matched_trials(families, tree.faces, positive_count, rng)
        for positive, negative in negative_by_positive.items():
            trials += [(positive, 1, relation_type), (negative, 0, relation_type)]
    if not trials:
        raise InsufficientDataError(
            f"No two families in {tree.root} have relatives of the same type in different photos."
        )
    rng.shuffle(trials)
    entries, labels, types = zip(*trials, strict=True)
    return TrialList(
        "the sampled kin", list(entries), np.arange(len(trials)), np.array(labels), np.array(types)
    )


def _collect_relative_groups(
    tree: DatasetTree, triplets: bool
) -> dict[str, dict[str, list[_RelativeGroup]]]:
    """Return the groups whose members all have images, by relation type and then by family."""
    relations_by_family = tree.read_relations()
    groups: dict[str, dict[str, list[_RelativeGroup]]] = defaultdict(lambda: defaultdict(list))
    for family in tree.families:
        relations = relations_by_family.get(family.name)
        if relations is None:
            continue
        typed_groups: Sequence[tuple[str, ...]] = (
            _list_typed_triplets(relations) if triplets else relations.list_typed_pairs()
        )
        for *members, relation_type in typed_groups:
            if all(member in family.members for member in members):
                group = [family.members[member] for member in members]
                groups[relation_type][family.name].append(group)
    return groups


def _list_typed_triplets(relations: Relations) -> list[tuple[str, str, str, str]]:
    """Return (father, mother, child, type) for each child with exactly one of each parent."""
    parents: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for (parent, child), code in sorted(relations.codes.items()):
        if code == RelationCode.PARENT:
            parents[child, relations.genders.get(parent)].append(parent)
    triplets = []
    for child, gender in relations.genders.items():
        fathers = parents[child, "m"]
        mothers = parents[child, "f"]
        if len(fathers) == len(mothers) == 1:
            triplets.append((fathers[0], mothers[0], child, "fms" if gender == "m" else "fmd"))
    return triplets


def _sample_matched_trials(
    families: list[list[_RelativeGroup]], faces: FaceTable, count: int, rng: random.Random
) -> dict[_Entry, _Entry]:
    """Sample up to `count` distinct positives, each mapped to a distinct negative.

    The negative replaces the positive's last face with one that has the same role in another
    family.
    """
    negative_by_positive: dict[_Entry, _Entry] = {}
    negatives: set[_Entry] = set()
    for _ in range(count * _MAX_ATTEMPTS_PER_TRIAL):
        family, other_family = rng.sample(families, 2)
        positive = _sample_entry(family, rng)
        negative = (*positive[:-1], _sample_entry(other_family, rng)[-1])
        is_duplicate = positive in negative_by_positive or negative in negatives
        if is_duplicate or faces.is_from_same_photo(positive):
            continue
        negative_by_positive[positive] = negative
        negatives.add(negative)
        if len(negatives) == count:
            break
    return negative_by_positive


def _sample_entry(groups: list[_RelativeGroup], rng: random.Random) -> _Entry:
    """Choose one of a family's groups, and then one image of each of its members."""
    return tuple(rng.choice(image_paths) for image_paths in rng.choice(groups))
