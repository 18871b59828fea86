"""Person codes recognise families in other photos, and do not restore anyone's embedding."""

import numpy as np
import pytest
from helpers import l2_normalize

from kinbase.leakage.person_codes import PersonCodes

FAMILY_COUNT = 40
MEMBER_COUNT = 5
EMBEDDING_SIZE = 128
ROWS_PER_FAMILY = 2 * MEMBER_COUNT
PEOPLE = [
    (f"F{family:04}", f"MID{member}")
    for family in range(FAMILY_COUNT)
    for member in range(MEMBER_COUNT)
    for _ in range(2)
]


def simulate_embeddings(people_seed, photo_seed):
    """Two photos of each person. Relatives are alike, as are all members that share a name."""
    rng = np.random.default_rng([0, people_seed])
    families = rng.normal(size=(FAMILY_COUNT, 1, 1, EMBEDDING_SIZE))
    members = rng.normal(size=(FAMILY_COUNT, MEMBER_COUNT, 1, EMBEDDING_SIZE))
    roles = np.random.default_rng(1).normal(size=(MEMBER_COUNT, 1, EMBEDDING_SIZE))
    noise = np.random.default_rng([2, photo_seed]).normal(size=(len(PEOPLE), EMBEDDING_SIZE))
    people = np.repeat(0.6 * families + members + 0.3 * roles, 2, axis=2)
    return people.reshape(noise.shape) + 0.6 * noise


TRAINING_EMBEDDINGS = simulate_embeddings(people_seed=0, photo_seed=0)
OTHER_PHOTOS = simulate_embeddings(people_seed=0, photo_seed=1)


@pytest.fixture(scope="module")
def codes():
    return PersonCodes.from_embeddings(TRAINING_EMBEDDINGS, PEOPLE)


def test_other_photos_are_recognized(codes):
    assert len(codes.find_training_families(OTHER_PHOTOS, PEOPLE)) == FAMILY_COUNT


def test_one_training_family_is_recognized_among_other_names(codes):
    embeddings = simulate_embeddings(people_seed=1, photo_seed=1)
    embeddings[:ROWS_PER_FAMILY] = OTHER_PHOTOS[:ROWS_PER_FAMILY]
    renamed_people = [(f"other-{family}", member) for family, member in PEOPLE[ROWS_PER_FAMILY:]]
    people = [*PEOPLE[:ROWS_PER_FAMILY], *renamed_people]
    assert codes.find_training_families(embeddings, people) == ["F0000"]


def test_renamed_families_are_recognized(codes):
    people = [(f"renamed-{family}", member) for family, member in PEOPLE]
    assert codes.find_training_families(OTHER_PHOTOS, people)


def test_families_without_member_names_are_recognized(codes):
    assert codes.find_training_families(OTHER_PHOTOS, [(family, None) for family, _ in PEOPLE])


@pytest.mark.parametrize("people_seed", range(1, 6))
def test_other_people_with_same_names_are_not_recognized(codes, people_seed):
    embeddings = simulate_embeddings(people_seed, photo_seed=1)
    assert codes.find_training_families(embeddings, PEOPLE) == []


def test_images_without_faces_are_not_recognized(codes):
    assert codes.find_training_families(np.zeros_like(OTHER_PHOTOS), PEOPLE) == []


def test_transferred_codes_fit_new_model(codes):
    matrix = np.random.default_rng(3).normal(size=(EMBEDDING_SIZE, 160))
    embeddings = simulate_embeddings(people_seed=1, photo_seed=2)
    new_codes = codes.transfer(embeddings, embeddings @ matrix)
    assert new_codes.find_training_families(OTHER_PHOTOS @ matrix, PEOPLE)


def test_stored_codes_do_not_restore_embeddings(codes):
    content = codes.to_dict()
    integers = np.array([content["codes"][family][member] for family, member in PEOPLE])
    signs = (integers[:, None] >> np.arange(16) & 1) * 2 - 1
    assert integers.max() < 2**16
    restored = l2_normalize(signs @ np.linalg.pinv(content["matrix"]).T)
    assert np.mean((restored * l2_normalize(TRAINING_EMBEDDINGS)).sum(1)) < 0.3
