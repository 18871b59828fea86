"""The batches of each sampler."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from kinbase.training.data.preparation import read_training_set
from kinbase.training.data.training_set import TrainingPairs, TrainingSet
from kinbase.training.recipe import Section
from kinbase.training.recipe_loading import load_recipe
from kinbase.training.samplers.adaptive import AdaptiveSampler
from kinbase.training.samplers.all_pairs import AllPairsSampler
from kinbase.training.samplers.relatives import RelativesSampler

parametrize_pair_sampler = pytest.mark.parametrize(
    "sampler_class", [AdaptiveSampler, AllPairsSampler]
)
parametrize_relation_type = pytest.mark.parametrize("relation_type", ["fd", "fs"])


@pytest.fixture
def kin_list():
    """Lists two of the four members of eight families."""
    rows = [f"F{family_id:04}/MID1,F{family_id:04}/MID3\n" for family_id in range(1, 9)]
    Path("kin.csv").write_text("p1,p2\n" + "".join(rows))
    return "kin.csv"


def sample_relatives_epoch(training_set):
    """Return image indices of shape (batches, 6 families, 2 relatives)."""
    sampler = RelativesSampler(training_set, 12, Section())
    batches = np.array(sampler.epoch(np.random.default_rng(0))).reshape(-1, 6, 2)
    assert len(batches) == len(sampler) == len(training_set.paths) // 12
    return batches


@pytest.mark.parametrize("has_pair_list", [False, True])
def test_relatives_batch_has_two_members_of_distinct_families(
    synthetic_dataset, kin_list, has_pair_list
):
    pairs = kin_list if has_pair_list else None
    training_set = read_training_set(synthetic_dataset.train, load_recipe("best"), pairs)
    batches = sample_relatives_epoch(training_set)
    assert (np.diff(training_set.families[batches]) == 0).all()
    assert (np.diff(training_set.members[batches]) != 0).all()
    assert all(len(set(training_set.families[batch[:, 0]])) == 6 for batch in batches)


@pytest.mark.parametrize(("has_pair_list", "expected_count"), [(False, 4), (True, 2)])
def test_pair_list_restricts_sampled_members(
    synthetic_dataset, kin_list, has_pair_list, expected_count
):
    pairs = kin_list if has_pair_list else None
    training_set = read_training_set(synthetic_dataset.train, load_recipe("best"), pairs)
    image_indices = sample_relatives_epoch(training_set).ravel()
    member_names = {training_set.paths[index].split("/")[1] for index in image_indices}
    assert len(member_names) == expected_count


class SampledEpoch(NamedTuple):
    training_set: TrainingSet
    image_pairs: np.ndarray
    is_kin: np.ndarray


def sample_pair_epoch(sampler_class, relation_type):
    """Sample from five families, each a parent (even label) and a child (odd label).

    Both members of a family have 1, 2, 3, 4 or 10 images, and all their image pairs are listed.
    """
    members = np.arange(10).repeat(np.repeat([1, 2, 3, 4, 10], 2))
    is_parent_of = (members[:, None] % 2 == 0) & (members[:, None] + 1 == members)
    rows = np.argwhere(is_parent_of)
    pairs = TrainingPairs(rows, np.ones(len(rows), int), np.full(len(rows), relation_type))
    training_set = TrainingSet([""] * len(members), members // 2, members, pairs)

    sampler = sampler_class(training_set, 4, sampler_class.Options())
    batches = sampler.epoch(np.random.default_rng(0))
    image_pairs = np.concatenate([batch.rows.reshape(2, -1).T for batch in batches])
    is_kin = np.concatenate([batch.kin for batch in batches]) == 1
    return SampledEpoch(training_set, image_pairs, is_kin)


@parametrize_pair_sampler
@parametrize_relation_type
def test_each_kin_pair_gets_a_negative_from_another_family(sampler_class, relation_type):
    training_set, image_pairs, is_kin = sample_pair_epoch(sampler_class, relation_type)
    left_families, right_families = training_set.families[image_pairs].T
    assert is_kin.mean() == 0.5
    assert ((left_families == right_families) == is_kin).all()


@pytest.mark.parametrize(
    ("sampler_class", "expected_counts"),
    [(AdaptiveSampler, [1, 4, 9, 9, 9]), (AllPairsSampler, [1, 4, 9, 16, 100])],
)
@parametrize_relation_type
def test_only_adaptive_sampler_caps_families_at_median(
    sampler_class, expected_counts, relation_type
):
    training_set, image_pairs, is_kin = sample_pair_epoch(sampler_class, relation_type)
    assert np.bincount(training_set.families[image_pairs[is_kin, 0]]).tolist() == expected_counts


@parametrize_pair_sampler
@parametrize_relation_type
def test_each_pair_has_a_parent_and_a_child(sampler_class, relation_type):
    training_set, image_pairs, _ = sample_pair_epoch(sampler_class, relation_type)
    assert (training_set.members[image_pairs].sum(1) % 2 == 1).all()


@parametrize_pair_sampler
@pytest.mark.parametrize(("relation_type", "is_symmetric"), [("fd", False), ("fs", True)])
def test_only_symmetric_relations_swap_sides(sampler_class, relation_type, is_symmetric):
    training_set, image_pairs, _ = sample_pair_epoch(sampler_class, relation_type)
    is_child_on_left = training_set.members[image_pairs[:, 0]] % 2 == 1
    assert is_child_on_left.any() == is_symmetric


@parametrize_pair_sampler
@parametrize_relation_type
def test_images_of_a_member_are_used_equally_often(sampler_class, relation_type):
    training_set, image_pairs, is_kin = sample_pair_epoch(sampler_class, relation_type)
    use_counts = np.bincount(image_pairs[is_kin].ravel(), minlength=len(training_set.paths))
    for image_indices in training_set.group_images_by_member():
        assert np.ptp(use_counts[image_indices]) <= 1
