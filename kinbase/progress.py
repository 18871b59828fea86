"""The package's logger and progress bars. Both follow the level of the `kinbase` logger."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger("kinbase")


@contextmanager
def track_progress(
    description: str, total: int, completed: int = 0
) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on standard error, if that is a terminal and INFO is enabled.

    Args:
        description: The bar's label.
        total: The step count at which the bar is full.
        completed: The number of steps that are already done.

    Yields:
        A function that advances the bar by a number of steps.
    """
    if not logger.isEnabledFor(logging.INFO):
        yield lambda step_count: None
        return

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with progress:
        task_id = progress.add_task(description, total=total, completed=completed)
        yield lambda step_count: progress.advance(task_id, step_count)
