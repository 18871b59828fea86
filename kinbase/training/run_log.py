"""The loss and learning rate of each step and the AUC of each epoch, as CSV and for TensorBoard."""

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kinbase.io.atomic import write_atomic
from kinbase.io.tables import format_rows
from kinbase.models.layout import RUN_LOG_FILE
from kinbase.progress import logger
from kinbase.training.checkpoint import TrainingProgress

# Each named loss adds a column. The names of the columns after `epoch` are the TensorBoard tags.
_COLUMNS = ("step", "epoch", "loss", "rate", "validation_auc")

type _LogRow = tuple[Any, ...]  # in the order of the columns


class RunLog:
    """Writes the whole log from the checkpoint, so that a resume skips and repeats no step."""

    def __init__(self, directory: Path, steps_per_epoch: int, total_steps: int) -> None:
        self._directory = directory
        self._steps_per_epoch = steps_per_epoch
        self._total_steps = total_steps
        self._next_event_step = 0  # the first step that this process has not sent to TensorBoard

    def write(self, progress: TrainingProgress) -> None:
        """Replace the CSV file, and append the new steps for TensorBoard if it is installed."""
        loss_names = list(dict.fromkeys(itertools.chain.from_iterable(progress.named_losses)))
        columns = [*_COLUMNS, *(f"loss/{name}" for name in loss_names)]
        rows = list(self._generate_rows(progress, loss_names))
        write_atomic(self._directory / RUN_LOG_FILE, format_rows([columns, *rows]))
        if writer_class := _import_summary_writer():
            new_rows = [row for row in rows if row[0] >= self._next_event_step]
            self._write_events(writer_class, columns[2:], new_rows)
            self._next_event_step = progress.step + 1

    def _generate_rows(
        self, progress: TrainingProgress, loss_names: list[str]
    ) -> Iterator[_LogRow]:
        aucs_by_step = {
            min(record.epoch * self._steps_per_epoch, self._total_steps): record.auc
            for record in progress.history
        }
        # The checkpoint of an earlier release has no records of its first steps.
        first_recorded_step = progress.step - len(progress.step_records) + 1
        records_by_step = dict(enumerate(progress.step_records, first_recorded_step))
        first_named_step = progress.step - len(progress.named_losses) + 1
        losses_by_step = dict(enumerate(progress.named_losses, first_named_step))
        for step in sorted(aucs_by_step.keys() | records_by_step.keys()):
            loss, learning_rate = records_by_step.get(step, (None, None))
            epoch = math.ceil(step / self._steps_per_epoch)
            terms = map(losses_by_step.get(step, {}).get, loss_names)
            yield (step, epoch, loss, learning_rate, aucs_by_step.get(step), *terms)

    def _write_events(self, writer_class: Any, tags: list[str], rows: list[_LogRow]) -> None:
        directory = self._directory / "tensorboard"
        if self._next_event_step == 0:  # `rows` repeats what an earlier process wrote
            for event_file in directory.glob("events.out.tfevents.*"):
                event_file.unlink()
        writer = writer_class(str(directory), filename_suffix=f".{self._next_event_step}")
        with closing(writer):
            for step, _, *scalars in rows:
                for tag, value in zip(tags, scalars, strict=True):
                    if value is not None:
                        writer.add_scalar(tag, value, step)


@functools.cache
def _import_summary_writer() -> Any:
    """Return TensorBoard's writer class, or None if the optional package is missing or broken."""
    if not find_spec("tensorboard"):
        return None
    try:
        from torch.utils.tensorboard import SummaryWriter
    except Exception as error:  # such as a protobuf version conflict, which must not stop training
        logger.warning("Continuing without TensorBoard, which fails to import: %s", error)
        return None
    return SummaryWriter
