"""Sample the probes and the gallery of a family search (track 3)."""

import random

import numpy as np

from kinbase.data.face_table import FaceTable
from kinbase.data.relations import RelationCode, Relations
from kinbase.data.tree import DatasetTree, Family
from kinbase.data.trials.lists import RetrievalList
from kinbase.errors import InsufficientDataError


def sample_retrieval_lists(
    tree: DatasetTree, seed: int, kin: bool
) -> tuple[RetrievalList, RetrievalList]:
    """Choose one member of each family as a probe, and put the others' images in the gallery.

    Args:
        tree: The families.
        seed: The random seed.
        kin: Whether the gallery keeps only each probe's blood relatives, by `mid.csv`, and only
            their faces from photos that the probe is not in.

    Returns:
        The probes and the gallery.
    """
    rng = random.Random(seed)
    relations_by_family = tree.read_relations() if kin else {}
    probes: list[tuple[str, str]] = []
    gallery: list[tuple[str, str]] = []
    for family in tree.families:
        relations = relations_by_family.get(family.name)
        if kin and relations is None:
            continue
        # The probe is the first member, in random order, who has any gallery image.
        for member in rng.sample(sorted(family.members), len(family.members)):
            if gallery_images := _list_gallery_images(family, member, relations, tree.faces):
                first_image = family.members[member][0]
                probes.append((tree.faces[first_image].member_folder or first_image, family.name))
                gallery += [(image, family.name) for image in gallery_images]
                break
    if len(probes) < 2:
        raise InsufficientDataError(
            f"A search needs two families with images of two relatives each; {tree.root} has "
            f"{len(probes)}."
        )
    rng.shuffle(gallery)
    return _build_list("the sampled probes", probes), _build_list("the sampled gallery", gallery)


def _list_gallery_images(
    family: Family, probe: str, relations: Relations | None, faces: FaceTable
) -> list[str]:
    """Return the images that match the member `probe`: all others', if `relations` is None."""
    other_members = [member for member in family.members if member != probe]
    if relations is None:
        return [image for member in other_members for image in family.members[member]]
    return [
        image
        for member in other_members
        if relations.codes.get((probe, member)) not in (None, RelationCode.SPOUSE)
        for image in family.members[member]
        if not faces.is_from_same_photo((*family.members[probe], image))
    ]


def _build_list(source: str, items: list[tuple[str, str]]) -> RetrievalList:
    return RetrievalList(
        source=source,
        paths=[path for path, _ in items],
        index=np.arange(len(items)),
        families=[family for _, family in items],
    )
