"""Check that a closed-set task's probes are new, although their families are known by design."""

from collections.abc import Sequence, Set

import numpy as np

from kinbase.errors import LeakageError, format_truncated_list
from kinbase.leakage.overlap import check_no_training_families
from kinbase.leakage.person_codes import Person
from kinbase.leakage.training_faces import TrainingFaces

# FIW itself files a few images under two members, so this count or fraction may be repeated.
_MAX_REPEATED_COUNT = 3
_MAX_REPEATED_FRACTION = 0.05
TRAINING_FIX = "train on the gallery alone, or classify families that the model was not trained on"


def check_few_repeated_probes(
    repeated_paths: Sequence[str], probe_count: int, location: str, fix: str
) -> list[str]:
    """Return a note on the probe images that are also in `location`, such as "the gallery".

    Raises:
        LeakageError: They are too many to be accidental. The message ends with `fix`.
    """
    if not repeated_paths:
        return []
    text = (
        f"{len(repeated_paths):,} of {probe_count:,} probes repeat an image of {location} "
        f"({format_truncated_list(repeated_paths)})"
    )
    tolerated_count = max(_MAX_REPEATED_COUNT, _MAX_REPEATED_FRACTION * probe_count)
    if len(repeated_paths) > min(tolerated_count, probe_count / 2):
        raise LeakageError(f"{text}: {fix}.")
    return [f"{text}."]


def find_trained_families(
    training_faces: TrainingFaces, embeddings: np.ndarray, people: Sequence[Person]
) -> set[str]:
    """Return the families among `people` that the person codes show to be training families."""
    return {
        family
        for codes in training_faces.person_codes
        for family in codes.find_training_families(embeddings, people)
    }


def check_no_training_members(
    training_faces: TrainingFaces, trained_families: Set[str], probes: Set[Person], list_name: str
) -> list[str]:
    """Check that a model was not trained on any photo of the people who are the probes.

    Args:
        training_faces: What the model was trained on.
        trained_families: The result of `find_trained_families` for the probes and the gallery.
        probes: The probes' family and member names.
        list_name: The name of the probes' list, for messages.

    Returns:
        A note on the probes for which the model's record cannot tell.

    Raises:
        LeakageError: The model was trained on one of these people.
    """
    families = {family for family, _ in probes if family}
    check_no_training_families(training_faces.unhashed_families, families, list_name)
    training_people = {
        (family, member)
        for codes in training_faces.person_codes
        for family, members in codes.codes.items()
        for member in members
    }
    shared_people = sorted(person for person in training_people if person in probes)
    if shared_people and trained_families:
        names = format_truncated_list([f"{family}/{member}" for family, member in shared_people])
        raise LeakageError(
            f"{list_name} contains people whom the model was trained on ({names}): {TRAINING_FIX}."
        )
    unrecorded_families = (training_faces.hashed_families | trained_families) - {
        family for family, _ in training_people
    }
    doubtful_families = unrecorded_families & families | {family for family, _ in shared_people}
    if not doubtful_families:
        return []
    return [
        f"The model may have been trained on other photos of the probes of "
        f"{format_truncated_list(sorted(doubtful_families))}. If so, these metrics are too high."
    ]
