"""Write a run's checkpoint and log, in the background if a GPU would wait for the disk."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Self

from kinbase.training.checkpoint import Checkpoint
from kinbase.training.run_log import RunLog


class CheckpointWriter:
    """A context manager that writes checkpoints in order, and waits for the last one on exit.

    Args:
        directory: The run's output directory.
        run_log: Is written after each checkpoint.
        in_background: Return from `write` at once. The checkpoint's arrays must then be copies
            that training does not change. A later call, or the exit, raises a write's error.
            If the disk is slower than training, a checkpoint replaces one that is still queued.
    """

    def __init__(self, directory: Path, run_log: RunLog, in_background: bool) -> None:
        self._directory = directory
        self._run_log = run_log
        self._in_background = in_background
        self._executor = ThreadPoolExecutor(1)
        self._pending_writes: deque[Future[None]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._executor:
            while self._pending_writes:
                self._pending_writes.popleft().result()

    def write(self, checkpoint: Checkpoint) -> None:
        """Replace the checkpoint file and the log."""
        if not self._in_background:
            self._write_files(checkpoint)
            return
        pending_writes = self._pending_writes
        while pending_writes and pending_writes[0].done():
            pending_writes.popleft().result()
        if len(pending_writes) > 1 and pending_writes[-1].cancel():
            pending_writes.pop()
        # The records are immutable, so it is sufficient to copy the lists of them.
        lists = {name: [*value] for name, value in checkpoint.progress if isinstance(value, list)}
        snapshot = replace(checkpoint, progress=checkpoint.progress.model_copy(update=lists))
        pending_writes.append(self._executor.submit(self._write_files, snapshot))

    def _write_files(self, checkpoint: Checkpoint) -> None:
        checkpoint.save(self._directory)
        self._run_log.write(checkpoint.progress)
