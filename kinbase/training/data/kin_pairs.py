"""Derive training pairs from the relations in each family's `mid.csv`."""

import numpy as np

from kinbase.data.datasets import FaceRecord
from kinbase.data.relations import RelationCode, Relations, read_relations
from kinbase.errors import InsufficientDataError, format_option
from kinbase.matching.vectors import group_indices_by_label
from kinbase.training.data.training_set import TrainingPairs, TrainingSet

_CLOSE_RELATION_CODES = (RelationCode.CHILD, RelationCode.PARENT, RelationCode.SIBLING)


def find_close_relatives(training_set: TrainingSet) -> list[np.ndarray]:
    """Return `training_set.relatives()`, restricted to parents, children and siblings.

    A family keeps all its pairs if it has no `mid.csv`, or if that lists none of its members.

    Raises:
        InsufficientDataError: No pair remains.
    """
    member_records = _get_member_records(training_set)
    member_names = [record.member or "" for record in member_records]
    close_relatives = []
    for member_pairs in training_set.relatives():
        relations = _read_family_relations(training_set, member_records[member_pairs[0, 0]])
        family_member_names = {member_names[member] for member in member_pairs.ravel()}
        if relations and relations.members & family_member_names:
            codes = [
                relations.codes.get((member_names[first], member_names[second]))
                for first, second in member_pairs
            ]
            member_pairs = member_pairs[[code in _CLOSE_RELATION_CODES for code in codes]]
        if len(member_pairs):
            close_relatives.append(member_pairs)
    if not close_relatives:
        raise InsufficientDataError(
            "No training family has images of a parent and child, or of siblings."
        )
    return close_relatives


def build_typed_pairs(training_set: TrainingSet) -> TrainingPairs:
    """Return every pair of images of two blood relatives, with its relation type.

    Raises:
        InsufficientDataError: No `mid.csv` gives such a pair.
    """
    member_images = training_set.group_images_by_member()
    member_records = _get_member_records(training_set)
    member_families = training_set.families[[images[0] for images in member_images]]
    pair_blocks = []  # all image pairs of each pair of members
    block_types = []
    for members in group_indices_by_label(member_families):
        relations = _read_family_relations(training_set, member_records[members[0]])
        if not relations:
            continue
        images = {member_records[member].member: member_images[member] for member in members}
        for first_name, second_name, relation_type in relations.list_typed_pairs():
            if first_name in images and second_name in images:
                grid = np.meshgrid(images[first_name], images[second_name])
                pair_blocks.append(np.stack(grid, -1).reshape(-1, 2))
                block_types.append(relation_type)
    if not pair_blocks:
        raise InsufficientDataError(
            f"The recipe needs relation types, and no mid.csv in {training_set.root} has any: "
            f"pass {format_option('train_pairs')} with a `ptype` column."
        )
    types = np.repeat(block_types, [len(block) for block in pair_blocks])
    return TrainingPairs(np.concatenate(pair_blocks), np.ones(len(types), int), types)


def _get_member_records(training_set: TrainingSet) -> list[FaceRecord]:
    """Return the record of each member's first image."""
    return [
        training_set.faces[training_set.paths[image_indices[0]]]
        for image_indices in training_set.group_images_by_member()
    ]


def _read_family_relations(training_set: TrainingSet, record: FaceRecord) -> Relations | None:
    if not record.family_folder:
        return None
    return read_relations(training_set.root / record.family_folder)
