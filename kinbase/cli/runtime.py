"""What surrounds every command: stream encoding, logging, argument checks and error reporting."""

import codecs
import gc
import io
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override

import click

from kinbase.api.validation import skip_type_validation
from kinbase.cli.binding import record_parameter_order
from kinbase.errors import KinbaseError, use_flag_syntax
from kinbase.progress import logger

_GC_THRESHOLD = 100_000  # net allocations between collections
_ENCODING_ERROR_HANDLER = "kinbase"
_ASCII_SYMBOLS = str.maketrans({"−": "-", "–": "-", "×": "x", "±": "+-", "…": "..."})


class KinbaseGroup(click.Group):
    """A command group that rejects repeated options, and reports errors without a traceback."""

    @override
    def main(self, *args: Any, **kwargs: Any) -> Any:
        codecs.register_error(_ENCODING_ERROR_HANDLER, _replace_with_ascii)
        if isinstance(sys.stdout, io.TextIOWrapper):  # if redirected, it may not be UTF-8
            sys.stdout.reconfigure(errors=_ENCODING_ERROR_HANDLER)
        warnings.filterwarnings("ignore", module="PIL")  # they concern metadata that is not used
        return super().main(*args, **kwargs)

    @override
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, command, command_arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            command_context = click.Context(command, ctx, name)
            _check_no_repeated_options(command_context, command_arguments)
            record_parameter_order(command_context, command_arguments)
        return name, command, command_arguments

    @override
    def invoke(self, ctx: click.Context) -> Any:
        # click has already checked the types, and pydantic is slow to import.
        with _log_to_stderr(), _reduce_gc_frequency(), use_flag_syntax(), skip_type_validation():
            try:
                return super().invoke(ctx)
            except KinbaseError as error:
                raise click.ClickException(str(error)) from error
            except MemoryError as error:
                raise click.ClickException(_describe_memory_error(error)) from error


class _StderrHandler(logging.Handler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        # `sys.stderr` is looked up each time: a progress bar replaces it to print above itself.
        print(record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    handler = _StderrHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


@contextmanager
def _reduce_gc_frequency() -> Iterator[None]:
    """Imports and long lists create many objects and no cycles; collecting them costs 10%."""
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)


def _describe_memory_error(error: MemoryError) -> str:
    """Suggest a smaller batch only if a network was running."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    if any(module.startswith("kinbase.backends.") for module in modules):
        return "Out of memory while running a network: lower --batch-size, or allow more memory."
    return (
        "Out of memory: split the input into shorter lists or fewer images, or allow more memory."
    )


def _replace_with_ascii(error: UnicodeError) -> tuple[str, int]:
    """Transliterate the symbols that kinbase prints, and escape other unencodable characters."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_ASCII_SYMBOLS)
    return text.encode("ascii", "backslashreplace").decode(), error.end


def _check_no_repeated_options(context: click.Context, arguments: list[str]) -> None:
    """Reject a repeated single-valued option, of which click would silently use the last."""
    _, _, parameters = context.command.make_parser(context).parse_args(list(arguments))
    for parameter in parameters:
        if parameters.count(parameter) > 1 and _is_single_valued(parameter):
            flags = " or ".join([parameter.opts[-1], *parameter.secondary_opts])
            raise click.UsageError(f"{flags} is given more than once: give it once.", context)


def _is_single_valued(parameter: click.Parameter) -> bool:
    is_flag = isinstance(parameter, click.Option) and parameter.is_flag
    has_no_value = is_flag and not parameter.secondary_opts
    return not (parameter.multiple or has_no_value)
