"""The learning-rate schedule."""

import math
from collections.abc import Sequence
from itertools import pairwise

from kinbase.training.recipe import Recipe, ScheduleConfig


def compute_learning_rate(
    recipe: Recipe, step: int, steps_per_epoch: int, epoch_losses: Sequence[float] = ()
) -> float:
    """Return the learning rate after milestone, plateau and cosine decay, warm-up and cool-down.

    Args:
        recipe: Gives the base rate, the schedule and the number of epochs.
        step: The index of the step, counted from 0 across all epochs.
        steps_per_epoch: The number of batches in an epoch.
        epoch_losses: The mean loss of each completed epoch, to detect plateaus.
    """
    schedule = recipe.schedule
    total_steps = recipe.epochs * steps_per_epoch
    epoch_index = step // steps_per_epoch

    milestone_count = sum(epoch_index >= milestone for milestone in schedule.milestones)
    learning_rate = recipe.optimizer.learning_rate * schedule.factor**milestone_count
    if plateau := schedule.plateau:
        plateau_count = sum(
            loss > (1 - plateau.min_relative_improvement) * previous_loss
            for previous_loss, loss in pairwise(epoch_losses)
        )
        lower_bound = min(learning_rate, plateau.min_learning_rate)
        learning_rate = max(learning_rate * schedule.factor**plateau_count, lower_bound)
    if schedule.cosine:
        learning_rate *= (1 + math.cos(math.pi * step / total_steps)) / 2
    warmup_steps, cooldown_steps = _compute_ramp_lengths(schedule, total_steps)
    warmup_factor = (step + 1) / max(warmup_steps, 1)
    cooldown_factor = (total_steps - step) / max(cooldown_steps, 1)
    return learning_rate * min(1.0, warmup_factor, cooldown_factor)


def _compute_ramp_lengths(schedule: ScheduleConfig, total_steps: int) -> tuple[int, int]:
    """Return the number of warm-up steps and of cool-down steps in a run of `total_steps`."""
    ramp_steps = schedule.warmup_steps + schedule.cooldown_steps
    if not schedule.scale_to_fit or ramp_steps <= total_steps:
        return schedule.warmup_steps, schedule.cooldown_steps
    warmup_steps = math.ceil(total_steps * schedule.warmup_steps / ramp_steps)
    return warmup_steps, total_steps - warmup_steps
