"""The learning-rate schedule and the optimizers."""

import pytest
import torch

from kinbase.training.optim.optimizers import AdamW, MXNetSGD
from kinbase.training.optim.schedule import compute_learning_rate
from kinbase.training.recipe import OptimizerConfig
from kinbase.training.recipe_loading import load_recipe

STEPS_PER_EPOCH = 247


@pytest.mark.parametrize(
    ("step", "expected_factor"),
    [
        (0, 1 / 200),
        (99, 0.5),
        (199, 1),
        (8 * STEPS_PER_EPOCH - 1, 1),
        (8 * STEPS_PER_EPOCH, 0.75),
        (14 * STEPS_PER_EPOCH, 0.75**2),
        (50 * STEPS_PER_EPOCH - 400, 0.75**5),
        (50 * STEPS_PER_EPOCH - 100, 0.75**5 / 4),
    ],
)
def test_paper_schedule_has_warmup_milestones_and_cooldown(step, expected_factor):
    learning_rate = compute_learning_rate(load_recipe("paper"), step, STEPS_PER_EPOCH)
    assert learning_rate == pytest.approx(1e-4 * expected_factor)


def test_cooldown_keeps_its_length_with_fewer_epochs():
    recipe = load_recipe("paper", {"epochs": 5})
    learning_rate = compute_learning_rate(recipe, 5 * STEPS_PER_EPOCH - 200, STEPS_PER_EPOCH)
    assert learning_rate == pytest.approx(5e-5)


def list_learning_rates(recipe, steps_per_epoch):
    steps = range(recipe.epochs * steps_per_epoch)
    return [compute_learning_rate(recipe, step, steps_per_epoch) for step in steps]


@pytest.mark.parametrize("name", ["best", "unified"])
@pytest.mark.parametrize("steps_per_epoch", [1, 7, 15, 106])
def test_short_run_reaches_full_learning_rate(name, steps_per_epoch):
    recipe = load_recipe(name)
    assert max(list_learning_rates(recipe, steps_per_epoch)) == recipe.optimizer.learning_rate


def test_best_schedule_on_full_fiw_is_not_scaled():
    expected = [0.01 * min(1, (step + 1) / 20, (369 - step) / 300) for step in range(369)]
    assert list_learning_rates(load_recipe("best"), 123) == expected


def test_paper_schedule_is_not_scaled_to_short_run():
    learning_rates = list_learning_rates(load_recipe("paper", {"epochs": 1}), 60)
    assert max(learning_rates) == pytest.approx(1e-5)


def test_learning_rate_drops_tenfold_on_each_plateau_down_to_its_minimum():
    recipe = load_recipe("unified-paper")
    epoch_losses = [4, 3, 2.99, 2, 2.1, 2.1]
    learning_rates = [
        compute_learning_rate(recipe, 10 * epoch, 10, epoch_losses[:epoch]) for epoch in range(7)
    ]
    assert learning_rates == pytest.approx([1e-3] * 3 + [1e-4] * 2 + [1e-5] * 2)


def test_sgd_clips_each_element_and_includes_learning_rate_in_velocity():
    weight = torch.tensor([1.0, 2.0], requires_grad=True)
    config = OptimizerConfig(rate=1, momentum=0.9, weight_decay=0.1, clip=1.5)
    optimizer = MXNetSGD([weight], config)
    for learning_rate in (0.1, 0.01):
        optimizer.learning_rate = learning_rate
        weight.grad = torch.tensor([10.0, -1.0])
        optimizer.step()
    # The velocity is (-0.16, 0.08), then 0.9 times that minus 0.01 × (1.5 + 0.084, -1 + 0.208).
    assert weight.tolist() == pytest.approx([0.84 - 0.15984, 2.08 + 0.07992])


def minimize_quartic(create_optimizer):
    weight = torch.linspace(-1, 1, 9).requires_grad_()
    optimizer = create_optimizer([weight])
    for _ in range(5):
        (weight - 0.3).pow(4).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return weight


def test_adamw_equals_pytorch_adamw():
    config = OptimizerConfig(name="adamw", rate=0.1, momentum=0.8, weight_decay=0.2, clip=None)
    actual = minimize_quartic(lambda weights: AdamW(weights, config))
    expected = minimize_quartic(
        lambda weights: torch.optim.AdamW(weights, 0.1, (0.8, 0.999), weight_decay=0.2)
    )
    assert torch.equal(actual, expected)
    assert actual[0] > -0.7
