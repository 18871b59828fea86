"""Time subprocesses, and print comparisons of them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

import click
from contenders import NOTE_PREFIX, TIMESTAMP_PREFIX
from tabulate import tabulate

KINBASE_COMMAND = (sys.executable, "-m", "kinbase")
CONTENDER_COMMAND = (sys.executable, Path(__file__).with_name("contenders.py"))


class Installation(NamedTuple):
    """An installed kinbase: its name in tables, its command, and its own `KINBASE_HOME`."""

    label: str
    command: tuple[object, ...]
    home: Path


@dataclass(frozen=True)
class ProcessMeasurement:
    """What one subprocess used and reported.

    Attributes:
        seconds: The wall time from start to exit.
        cpu_seconds: The user and system time, on all cores.
        phase_seconds: A contender's time for loading, and then for each input.
        peak_mib: The peak resident memory.
        note: A contender's note on its last input, such as a face count.
        stdout: All that it printed.
    """

    seconds: float
    cpu_seconds: float
    phase_seconds: list[float]
    peak_mib: int
    note: str
    stdout: str


def measure_process(*command: object, home: Path | None = None) -> ProcessMeasurement:
    """Run `command`, which must succeed. If `home` is not None, it replaces `KINBASE_HOME`."""
    environment = os.environ | ({"KINBASE_HOME": str(home)} if home else {})
    start_time = time.time()
    process = subprocess.Popen(
        [*map(str, command)], stdout=subprocess.PIPE, text=True, env=environment
    )
    lines = list(process.stdout or ())
    _, exit_status, usage = os.wait4(process.pid, 0)
    if exit_status:
        raise click.ClickException(f"{command} failed.")
    timestamps = [start_time, *map(float, _extract_values(lines, TIMESTAMP_PREFIX))]
    notes = _extract_values(lines, NOTE_PREFIX)
    return ProcessMeasurement(
        seconds=time.time() - start_time,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        phase_seconds=[end - start for start, end in pairwise(timestamps)],
        peak_mib=usage.ru_maxrss >> 10,
        note=notes[-1] if notes else "",
        stdout="".join(lines),
    )


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table with a left-aligned first column and right-aligned other columns."""
    alignments = ["left"] + ["right"] * (len(header) - 1)
    click.echo(f"\n{title}")
    click.echo(tabulate(rows, header, "plain", colalign=alignments, disable_numparse=True))


class Timing(NamedTuple):
    """One round of one contender. Timings are ordered by `work_seconds`.

    Attributes:
        work_seconds: The time for the large input, without start-up where that is separable.
        small_seconds: The time for the small input, with start-up.
        large_seconds: The time for the large input, with start-up.
        peak_mib: The peak resident memory.
        note: As in `ProcessMeasurement`.
    """

    work_seconds: float
    small_seconds: float
    large_seconds: float
    peak_mib: int
    note: str = ""


class Comparison:
    """A context manager that times the contenders added in its block, and prints their table.

    The contenders run in turn, and each one's fastest round is reported. The first is the baseline.

    Args:
        title: The table's title.
        item_counts: The number of items in the small and in the large input.
        inputs: The small and the large input, as command-line arguments.
        round_count: How many times each contender runs. With 0, nothing is printed.
    """

    def __init__(
        self, title: str, item_counts: tuple[int, int], inputs: Sequence[object], round_count: int
    ) -> None:
        self._title = title
        self._item_counts = item_counts
        self._inputs = inputs
        self._round_count = round_count
        self._timers: dict[str, Callable[[], Timing]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None and self._round_count:
            self._print_timings(self._measure_fastest_rounds())

    def add_contender(self, name: str, model: object, label: str = "") -> None:
        """Add `prepare_{name}` of contenders.py. The small input is also its warm-up."""

        def time_contender() -> Timing:
            process = measure_process(*CONTENDER_COMMAND, name, model, *self._inputs)
            load_seconds, small_seconds, large_seconds = process.phase_seconds
            return Timing(
                work_seconds=large_seconds,
                small_seconds=load_seconds + small_seconds,
                large_seconds=load_seconds + large_seconds,
                peak_mib=process.peak_mib,
                note=process.note,
            )

        self._timers[f"{name} {label or Path(str(model)).stem[:12]}"] = time_contender

    def add_command(
        self,
        name: str,
        *arguments: object,
        installation: Installation | None = None,
        label: str = "command",
    ) -> None:
        """Add a kinbase command, whose throughput includes its start-up.

        In `arguments`, {input} is replaced by the input and {output} by an empty directory.
        Without an `installation`, the kinbase that runs the benchmark runs the command.
        """
        program, command, home = installation or ("kinbase", KINBASE_COMMAND, None)

        def run_command(input_argument: object) -> ProcessMeasurement:
            with tempfile.TemporaryDirectory() as output_directory:
                words = [
                    str(argument).format(input=input_argument, output=output_directory)
                    for argument in arguments
                ]
                return measure_process(*command, name, *words, "--quiet", home=home)

        def time_command() -> Timing:
            small_run, large_run = map(run_command, self._inputs)
            return Timing(
                work_seconds=large_run.seconds,
                small_seconds=small_run.seconds,
                large_seconds=large_run.seconds,
                peak_mib=large_run.peak_mib,
                note=f"{large_run.cpu_seconds:.1f} CPU s",
            )

        self._timers[f"{program} {name} ({label})"] = time_command

    def add_command_and_function(self, name: str, *arguments: object, **options: object) -> None:
        """Add a command and its API function. An option that is False becomes a `--no-` flag."""
        flags = [
            f"--no-{option}" if value is False else f"--{option.replace('_', '-')}={value}"
            for option, value in options.items()
        ]
        self.add_command(name, *arguments, *flags)
        call_json = json.dumps([name, arguments, options], default=str)
        self.add_contender("kinbase_function", call_json, label=name)

    def _measure_fastest_rounds(self) -> list[Timing]:
        rounds = [[timer() for timer in self._timers.values()] for _ in range(self._round_count)]
        return [min(timings) for timings in zip(*rounds, strict=True)]

    def _print_timings(self, timings: list[Timing]) -> None:
        baseline = timings[0]
        small_count, large_count = self._item_counts
        header = [
            "",
            f"{small_count:,} in total",
            f"{large_count:,} in total",
            "per second",
            "ratio",
            "total ratios",
            "peak MiB",
            "",
        ]
        rows = [
            [
                name,
                f"{timing.small_seconds:.2f} s",
                f"{timing.large_seconds:.2f} s",
                f"{large_count / timing.work_seconds:,.1f}",
                f"{baseline.work_seconds / timing.work_seconds:.2f}",
                f"{baseline.small_seconds / timing.small_seconds:.2f}, "
                f"{baseline.large_seconds / timing.large_seconds:.2f}",
                timing.peak_mib,
                timing.note,
            ]
            for name, timing in zip(self._timers, timings, strict=True)
        ]
        print_table(self._title, header, rows)


def _extract_values(lines: list[str], prefix: str) -> list[str]:
    return [line.removeprefix(prefix).strip() for line in lines if line.startswith(prefix)]
