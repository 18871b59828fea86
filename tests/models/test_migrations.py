"""The interpretation of earlier releases' metadata and checkpoints."""

import numpy as np
import pytest

from kinbase.models.migrations import (
    has_pooling_only_tail,
    infer_checkpoint_scorer_name,
    is_former_best_recipe,
    migrate_metadata,
    migrate_recipe,
)

FORMER_BEST = {"epochs": 6, "batch_size": 64, "optimizer": {"rate": 0.01}}
CURRENT_BEST = {"epochs": 8, "batch_size": 64, "optimizer": {"name": "relative", "rate": 0.1}}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"format": 1}, "cosine"),
        ({"format": 2}, "fusion"),
        ({"format": 3, "scorer": "corrected"}, "corrected"),
    ],
)
def test_format_implies_scorer_unless_one_is_named(content, expected):
    assert migrate_metadata(content)["scorer"] == expected


@pytest.mark.parametrize(
    ("section_key", "stored_name", "expected"),
    [
        ("objective", "kinbase.training.family_head:FamilyHead", "family-head"),
        ("objective", "kinbase.training.objectives.sphere:Sphere", "sphere"),
        ("sampler", "kinbase.training.samplers.all_pairs:AllPairs", "all-pairs"),
        ("objective", "my_package.sphere:Sphere", "my_package.sphere:Sphere"),
    ],
)
def test_only_built_in_class_paths_become_plugin_names(section_key, stored_name, expected):
    recipe = {"epochs": 1, section_key: {"name": stored_name, "scale": 2}}
    assert migrate_recipe(recipe) == {"epochs": 1, section_key: {"name": expected, "scale": 2}}


@pytest.mark.parametrize(
    ("stored_name", "group_names", "expected"),
    [
        (None, {"state"}, "cosine"),
        (None, {"state", "best_fusion"}, "fusion"),
        ("corrected", {"state"}, "corrected"),
    ],
)
def test_unnamed_checkpoint_scorer_is_inferred_from_arrays(stored_name, group_names, expected):
    assert infer_checkpoint_scorer_name(stored_name, group_names) == expected


def test_former_best_recipe_is_recognized():
    assert is_former_best_recipe(FORMER_BEST, CURRENT_BEST, None)


@pytest.mark.parametrize(
    ("requested_recipe", "stored_scorer_name"),
    [
        (CURRENT_BEST, "cosine"),
        ({**CURRENT_BEST, "batch_size": 32}, None),
        ({**CURRENT_BEST, "optimizer": {"rate": 0.1}}, None),
    ],
    ids=["recent_checkpoint", "other_key_changed", "other_optimizer"],
)
def test_other_recipe_changes_are_not_migrated(requested_recipe, stored_scorer_name):
    assert not is_former_best_recipe(FORMER_BEST, requested_recipe, stored_scorer_name)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({}, False),
        ({"network/scale": (4,), "objective/weight": (4, 4)}, True),
        ({"network/weight": (4, 4)}, False),
    ],
)
def test_tail_without_matrix_is_pooling_only(shapes, expected):
    state = {name: np.zeros(shape) for name, shape in shapes.items()}
    assert has_pooling_only_tail(state) is expected
