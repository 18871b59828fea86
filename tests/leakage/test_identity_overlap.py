"""Validation people who share their names with training people are compared by embedding."""

import numpy as np
import pytest
from simulated_families import simulate_photos

from kinbase.data.face_table import FaceTable
from kinbase.errors import LeakageError
from kinbase.leakage.identity_overlap import check_no_shared_identities

PATHS = [f"F{family:04}/MID1/{photo}.jpg" for family in range(40) for photo in range(3)]


def build_embed_function(people_seed, photo_seed):
    people = np.random.default_rng(people_seed).normal(size=(40, 64))
    embeddings = simulate_photos(people, 3, np.random.default_rng(photo_seed))
    return lambda paths: embeddings[[PATHS.index(path) for path in paths]]


def check_against_training_people(embed_validation):
    faces = list(FaceTable(PATHS).values())
    check_no_shared_identities(
        faces,
        faces,
        embed_training=build_embed_function(people_seed=0, photo_seed=1),
        embed_validation=embed_validation,
        validation_name="aligned/val",
    )


def test_other_photos_of_training_people_are_rejected():
    with pytest.raises(LeakageError, match=r"aligned/val.*F0000"):
        check_against_training_people(build_embed_function(people_seed=0, photo_seed=2))


def test_other_people_with_training_names_are_accepted():
    check_against_training_people(build_embed_function(people_seed=3, photo_seed=2))
