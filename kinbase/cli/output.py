"""Printing a command's result, as JSON or as text."""

import functools
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import click

from kinbase.cli.options import Callback, Decorator
from kinbase.progress import logger

Result = Mapping[str, Any]


def report_result(print_text: Callable[[Result], None]) -> Decorator:
    """Return a decorator that prints a command's return value, and adds --json and --quiet.

    The command receives only the options that the user passed, so that the API's defaults apply.
    The exit status is 1 if the result has `problems`.

    Args:
        print_text: Prints the result when --json is absent.
    """

    def decorate(command: Callback) -> Callback:
        @click.option(
            "--json", "as_json", is_flag=True, help="Print the result as one JSON object."
        )
        @click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
        @functools.wraps(command)
        def run_and_print(as_json: bool, quiet: bool, **arguments: Any) -> None:
            is_rank_zero = os.environ.get("RANK", "0") == "0"  # under torchrun, only it prints
            logger.setLevel(logging.INFO if is_rank_zero and not quiet else logging.WARNING)
            explicit_arguments = {
                name: value for name, value in arguments.items() if value not in (None, ())
            }
            result = command(**explicit_arguments)
            if not is_rank_zero:
                return
            if as_json:
                click.echo(json.dumps(result, allow_nan=False))
            else:
                print_text(result)
            if result.get("problems"):
                raise click.exceptions.Exit(1)

        return run_and_print

    return decorate


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Print left-aligned columns, followed by an empty line."""
    from tabulate import tabulate

    # `format_filename` replaces the bytes of a path that are not valid UTF-8.
    cells = [[click.format_filename(str(cell)) for cell in row] for row in rows]
    if title:
        click.secho(title, bold=True)
    click.echo(tabulate([header, *cells], tablefmt="plain", disable_numparse=True))
    click.echo()


def print_ignored_face_count(count: int) -> None:
    """Print how many faces other than each image's main face were ignored, if any were."""
    if count:
        click.echo(f"Passed over {count:,} other faces: --all-faces takes them too.")
