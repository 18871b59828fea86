"""When two faces of one photo are, and are not, kept apart."""

import numpy as np
import pytest
from helpers import l2_normalize

from kinbase.matching.album_clustering import cluster_album_faces

THRESHOLD = 0.3
SIZE = 2048  # so that random vectors are nearly orthogonal


def sample_faces(center, count, cosine, seed):
    """Return `count` vectors around the unit `center`, whose pairs have about this `cosine`."""
    noise = l2_normalize(np.random.default_rng(seed).normal(size=(count, SIZE)))
    return cosine**0.5 * center + (1 - cosine) ** 0.5 * noise


def cluster(vectors, photo_labels, name_labels=None, **options):
    return cluster_album_faces(
        vectors,
        THRESHOLD,
        photo_labels=np.array(photo_labels),
        name_labels=np.array(name_labels or [-1] * len(vectors)),
        **options,
    ).tolist()


@pytest.fixture
def person():
    return np.eye(SIZE)[0]


@pytest.fixture
def sisters(person):
    """Six faces of each of two sisters, alike enough to merge unless a photo shows both."""
    centers = sample_faces(person, 2, 0.6, seed=0)
    return np.vstack([sample_faces(centers[index], 6, 0.7, seed=index + 1) for index in range(2)])


def test_sheet_of_near_identical_faces_is_one_person(person):
    assert len(set(cluster(sample_faces(person, 7, 0.9, seed=0), [0] * 6 + [1]))) == 1


@pytest.mark.parametrize("collage_count", [1, 3, 5])
def test_collages_do_not_split_other_photos(person, collage_count):
    photo_labels = [*range(8), *np.repeat(8 + np.arange(collage_count), 4)]
    labels = cluster(sample_faces(person, len(photo_labels), 0.52, seed=0), photo_labels)
    assert len(set(labels[:8])) == 1


def test_collages_that_repeat_two_shots_do_not_split_other_photos(person):
    faces = sample_faces(person, 10, 0.52, seed=0)[[*range(8), 8, 9, 8, 9, 8, 9]]
    assert len(set(cluster(faces, [*range(8), 8, 8, 9, 9, 10, 10])[:8])) == 1


def test_faces_of_collage_join_the_person_whom_other_photos_confirm(person):
    labels = cluster(sample_faces(person, 12, 0.52, seed=0), [*range(8), 8, 8, 8, 8])
    assert len(set(labels)) == 1


def test_sister_in_one_shared_photo_does_not_join(sisters):
    labels = cluster(sisters[:7], [0, 1, 2, 3, 4, 5, 0])
    assert labels[6] not in labels[:6]


def test_similar_faces_of_one_photo_stay_apart(sisters):
    first_label, second_label = cluster(sisters[[0, 6]], [0, 0])
    assert first_label != second_label


def test_sisters_who_share_several_photos_stay_two_people(sisters):
    assert len(set(cluster(sisters, range(12)))) == 1
    labels = cluster(sisters, [0, 1, 2, 3, 4, 5, 0, 1, 2, 6, 7, 8])
    assert len(set(labels[:6])) == len(set(labels[6:])) == 1
    assert labels[0] != labels[6]


def test_near_identical_faces_with_different_names_stay_apart(person):
    labels = cluster(sample_faces(person, 3, 0.9, seed=0), [0, 1, 2], name_labels=[0, 1, 1])
    assert labels[0] != labels[1] == labels[2]


def create_two_pairs(cosine):
    """Return two orthogonal pairs of vectors. Those of one pair have `cosine`."""
    return np.kron(np.eye(2), [[1, 0], [cosine, (1 - cosine**2) ** 0.5]])


def test_penalty_raises_threshold_only_within_crowd():
    crowd_vectors = np.array([[0.5], [0.5], [0.5], [0]])
    labels = cluster(create_two_pairs(0.55), range(4), crowd_vectors=crowd_vectors)
    assert labels[0] != labels[1]
    assert labels[2] == labels[3]


def test_faces_that_are_more_alike_as_kin_stay_apart():
    kinship_vectors = np.vstack([create_two_pairs(0.95)[:2], create_two_pairs(0.55)[2:]])
    labels = cluster(create_two_pairs(0.55), range(4), kinship_vectors=kinship_vectors)
    assert labels[0] != labels[1]
    assert labels[2] == labels[3]


def test_face_that_is_too_unlike_one_photo_joins_many(person):
    faces = sample_faces(person, 8, 0.7, seed=0)
    doubtful_face = sample_faces(person, 1, 0.45**2 / 0.7, seed=1)  # 0.45 with each other face
    assert len(set(cluster(np.vstack([faces[:1], doubtful_face]), range(2)))) == 2
    assert len(set(cluster(np.vstack([faces, doubtful_face]), range(9)))) == 1


def test_loose_cluster_does_not_absorb_a_stranger(person):
    faces = sample_faces(person, 40, 0.2, seed=0)
    stranger = sample_faces(person, 1, 0.275**2 / 0.2, seed=1)  # 0.275 with each other face
    labels = cluster(np.vstack([faces, stranger]), range(41), name_labels=[0] * 40 + [-1])
    assert labels[40] != labels[0]
