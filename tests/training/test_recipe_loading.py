"""Reading, merging and validating recipes."""

import json
from pathlib import Path

import pytest

from kinbase.errors import RecipeError
from kinbase.training.recipe_loading import load_recipe

OBJECTIVE_WITH_RATE = """
import torch

from kinbase.training.recipe import Section


class DropoutHead(torch.nn.Module):
    class Options(Section):
        rate: float = 0.1
"""


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ({"epoch": 5}, "did you mean `epochs`"),
        ({"rate": 1}, "did you mean `optimizer.rate`"),
        ({"objective.normalise": False}, "did you mean `objective.normalize`"),
        ({"tail.block": 1}, "did you mean `tail.blocks`"),
        ({"sampler.size": 1}, "`sampler.size`"),
        ({"epochs": 0}, "`epochs` is 0"),
        ({"optimizer.rate": "fast"}, "`optimizer.rate` is 'fast'"),
        ({"objective.name": "arcface"}, "'arcface'.*module:Class"),
        ({"objective.name": "shuffle"}, "'shuffle'.*module:Class"),
    ],
)
def test_invalid_override_is_named_in_error(overrides, expected_text):
    with pytest.raises(RecipeError, match=expected_text):
        load_recipe("paper", overrides)


def test_python_attribute_name_is_not_a_recipe_key():
    with pytest.raises(RecipeError, match=r"`optimizer\.learning_rate`"):
        load_recipe("paper", {"optimizer.learning_rate": 1})


def test_pooled_features_require_a_tail():
    with pytest.raises(RecipeError, match="`traits`"):
        load_recipe("best", {"tail": None})


def test_pair_objective_requires_a_pair_sampler():
    with pytest.raises(RecipeError, match="objective unified and the sampler shuffle"):
        load_recipe("unified", {"sampler.name": "shuffle"})


def test_recipe_file_extends_shipped_recipe():
    Path("custom.yaml").write_text("extends: paper-classification\noptimizer:\n  rate: 1e-3\n")
    recipe = load_recipe("custom.yaml")
    assert recipe.optimizer.learning_rate == 1e-3
    assert recipe.optimizer.clip == 1.5
    assert recipe.objective.normalize is False


def test_replaced_optimizer_inherits_options():
    optimizer = load_recipe("paper", {"optimizer.name": "adamw"}).optimizer
    assert (optimizer.name, optimizer.learning_rate, optimizer.clip) == ("adamw", 1e-4, 1.5)


def test_replaced_objective_passes_on_no_option_named_rate():
    Path("dropout_head.py").write_text(OBJECTIVE_WITH_RATE)
    Path("custom.yaml").write_text(
        "extends: paper\nobjective:\n  name: dropout_head:DropoutHead\n  rate: 0.5\n"
    )
    assert load_recipe("custom.yaml").objective.rate == 0.5
    objective = load_recipe("custom.yaml", {"objective.name": "contrastive"}).objective
    assert objective.model_dump() == {"name": "contrastive", "temperature": 0.08}


def test_paper_recipe_has_the_signature_that_the_first_release_stored():
    path = Path(__file__).parents[1] / "stored" / "paper-recipe-0.1.0.json"
    assert load_recipe("paper").model_dump(exclude_defaults=True) == json.loads(path.read_text())
