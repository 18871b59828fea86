"""Log an estimate of a run's duration after its first steps."""

import time

from kinbase.distributed import is_main_process
from kinbase.errors import format_option
from kinbase.progress import logger

_WARMUP_STEPS = 2  # not timed, because they select kernels and allocate memory
# Timing ends at whichever of these is reached first.
_MAX_TIMED_STEPS = 20
_MAX_TIMED_SECONDS = 10
_HOUR_SECONDS = 3600


class DurationEstimator:
    """Times the first steps, and logs one estimate: a warning if it exceeds an hour.

    Args:
        step_count: The number of steps that remain.
        suggest_best_recipe: Recommend the recipe `best` in the warning.
    """

    def __init__(self, step_count: int, suggest_best_recipe: bool) -> None:
        self._step_count = step_count
        self._suggest_best_recipe = suggest_best_recipe
        self._completed_steps = 0
        self._untimed_steps = 0
        self._start_time = time.monotonic()
        self._is_estimate_pending = is_main_process()

    def record_steps(self, step_count: int) -> None:
        """Count completed steps, and log the estimate once enough of them are timed."""
        is_warmup = self._completed_steps < _WARMUP_STEPS
        self._completed_steps += step_count
        if is_warmup:
            self._untimed_steps = self._completed_steps
            self._start_time = time.monotonic()
            return
        timed_steps = self._completed_steps - self._untimed_steps
        timed_seconds = time.monotonic() - self._start_time
        is_timing_complete = (
            timed_steps >= _MAX_TIMED_STEPS
            or timed_seconds > _MAX_TIMED_SECONDS
            or self._completed_steps == self._step_count
        )
        if self._is_estimate_pending and is_timing_complete:
            self._is_estimate_pending = False
            self._log_estimate(timed_seconds / timed_steps * self._step_count)

    def _log_estimate(self, seconds: float) -> None:
        message = f"Training will take about {_format_duration(seconds)}, besides validation."
        if seconds <= _HOUR_SECONDS:
            logger.info("%s", message)
            return
        if self._suggest_best_recipe:
            message += f" {format_option('recipe', 'best')} takes minutes, and is more accurate."
        logger.warning("%s", message)


def _format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that gives a value of at least 2."""
    units = (("days", 24 * _HOUR_SECONDS), ("hours", _HOUR_SECONDS), ("minutes", 60))
    for unit_name, unit_seconds in units:
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit_name}"
    return f"{max(2, seconds):.0f} seconds"
