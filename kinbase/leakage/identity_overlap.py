"""Detect validation people who are training people in other photos.

Splitting each person's photos between two directories shares no image, but leaks every identity.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from kinbase.data.datasets import FaceRecord
from kinbase.errors import LeakageError, format_truncated_list
from kinbase.matching.vectors import average_by_label, unit

_MAX_PROBE_COUNT = 100
_MAX_DISTRACTOR_COUNT = 50
_PHOTOS_PER_PERSON = 3
_MAX_IDENTIFICATION_RATE = 0.3  # chance is about 1 / _MAX_DISTRACTOR_COUNT

type _PersonKey = tuple[str, str]  # the names of the family and of the member
type _EmbedPaths = Callable[[list[str]], np.ndarray]


def check_no_shared_identities(
    training_faces: Iterable[FaceRecord],
    validation_faces: Iterable[FaceRecord],
    *,
    embed_training: _EmbedPaths,
    embed_validation: _EmbedPaths,
    validation_name: str,
) -> None:
    """Check by rank-1 identification that people with the same names in both sets are different.

    Args:
        training_faces: The records of the training images.
        validation_faces: The records of the validation images.
        embed_training: Returns the embeddings of training images, given their records' paths.
        embed_validation: The same for validation images.
        validation_name: The name of the validation set, for the message.

    Raises:
        LeakageError: Many validation people are identified as the training person of their name.
    """
    training_paths = _group_paths_by_person(training_faces)
    validation_paths = _group_paths_by_person(validation_faces)
    probe_people = sorted(training_paths.keys() & validation_paths.keys())[:_MAX_PROBE_COUNT]
    if not probe_people:
        return
    distractors = sorted(training_paths.keys() - set(probe_people))[:_MAX_DISTRACTOR_COUNT]
    gallery_people = [*probe_people, *distractors]

    gallery = _embed_people(embed_training, [training_paths[key] for key in gallery_people])
    probes = _embed_people(embed_validation, [validation_paths[key] for key in probe_people])
    center = gallery.mean(0)
    nearest_indices = (unit(probes - center) @ unit(gallery - center).T).argmax(1)
    identified_people = [
        person for index, person in enumerate(probe_people) if nearest_indices[index] == index
    ]
    if len(identified_people) > max(1, _MAX_IDENTIFICATION_RATE * len(probe_people)):
        families = sorted({family for family, _ in identified_people})
        raise LeakageError(
            f"{validation_name} contains other photos of the training families "
            f"({format_truncated_list(families)}): validate on other families."
        )


def _group_paths_by_person(faces: Iterable[FaceRecord]) -> dict[_PersonKey, list[str]]:
    paths_by_person = defaultdict(list)
    for face in faces:
        if face.family and face.member:
            paths_by_person[face.family, face.member].append(face.path)
    return {person: paths[:_PHOTOS_PER_PERSON] for person, paths in paths_by_person.items()}


def _embed_people(embed_paths: _EmbedPaths, paths_by_person: list[list[str]]) -> np.ndarray:
    """Return each person's mean unit embedding."""
    embeddings = embed_paths([path for paths in paths_by_person for path in paths])
    photo_counts = [len(paths) for paths in paths_by_person]
    person_labels = np.repeat(np.arange(len(paths_by_person)), photo_counts)
    return average_by_label(unit(embeddings), person_labels)
