"""Bind each `--name` and `--input-scaling` to its model or file, by the command line's order.

click collects each option's values separately, and the API takes lists in its own order.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import click

from kinbase.errors import ArgumentError

_ORDER_KEY = "kinbase.parameter_order"
_ENTRY_PARAMETERS = ("submission", "model", "predictions")  # in the order of the API's `name`


class _Occurrence(NamedTuple):
    """One value on the command line: its parameter, and its index among that parameter's."""

    parameter: str
    value_index: int


def record_parameter_order(context: click.Context, arguments: Sequence[str]) -> None:
    """Store which parameter each of a command's valid `arguments` belongs to, for the callbacks."""
    parameters = context.command.params
    option_by_flag = {
        flag: parameter
        for parameter in parameters
        if isinstance(parameter, click.Option) and not parameter.is_flag
        for flag in parameter.opts
    }
    positional_names = [item.name or "" for item in parameters if isinstance(item, click.Argument)]
    positional_name = positional_names[-1] if positional_names else ""  # only it may repeat
    names = []
    tokens = iter(arguments)
    for token in tokens:
        flag, separator, _ = token.partition("=")
        if token == "--":
            names += [positional_name for _ in tokens]
        elif flag in option_by_flag:
            names.append(option_by_flag[flag].name or "")
            if not separator:
                next(tokens, None)
        elif token == "-" or not token.startswith("-"):
            names.append(positional_name)
    context.meta[_ORDER_KEY] = names


def bind_names(
    context: click.Context, _option: click.Parameter, names: tuple[str, ...]
) -> tuple[str | None, ...]:
    """Return a name, or None, for each model and file in the API's order.

    Several names in a row label as many entries before them. If the first name precedes every
    entry, each name labels what follows it.

    Raises:
        ArgumentError: The entry of a name is ambiguous.
    """
    if not names or context.resilient_parsing:
        return names
    runs = _split_into_runs(context, "name", _ENTRY_PARAMETERS)
    entries = sorted(
        (item for run in runs for item in run if item.parameter != "name"), key=_get_api_order
    )
    are_names_first = runs[0][0].parameter == "name"
    name_by_entry = {}
    for run, next_run in _pair_runs(runs):
        name_run, entry_run = (run, next_run) if are_names_first else (next_run, run)
        # One name after several files, as a shell pattern gives them, may be meant for all.
        if len(name_run) == 1 and not are_names_first and entry_run[-1].parameter != "submission":
            entry_run = entry_run[-1:]
        is_in_api_order = entry_run == sorted(entry_run, key=_get_api_order)
        if name_run and not (len(name_run) == len(entry_run) and is_in_api_order):
            raise ArgumentError(
                f"--name {names[name_run[0].value_index]} could label any of the {len(entries)} "
                "models and files: put each --name directly after the one that it labels."
            )
        for entry, name in zip(entry_run, name_run, strict=False):
            name_by_entry[entry] = names[name.value_index]
    return tuple(map(name_by_entry.get, entries))


def bind_input_scalings(
    context: click.Context, _option: click.Parameter, scalings: tuple[str, ...]
) -> tuple[str, ...]:
    """Give each scaling that lies between models to the model before it, and the others `auto`.

    Scalings that start before the first model, or all follow the last, are returned unchanged:
    the API gives them to the models that need one.
    """
    if not scalings or context.resilient_parsing:
        return scalings
    runs = _split_into_runs(context, "input_scaling", ("model",))
    if len(runs) <= 2 or runs[0][0].parameter != "model":
        return scalings
    bound_scalings = []
    for model_run, scaling_run in _pair_runs(runs):
        if len(scaling_run) not in (0, 1, len(model_run)):
            raise ArgumentError(
                f"--input-scaling is given {len(scaling_run)} times after {len(model_run)} "
                "model(s): put each directly after its --model."
            )
        bound_scalings += ["auto"] * (len(model_run) - len(scaling_run))
        bound_scalings += [scalings[scaling.value_index] for scaling in scaling_run]
    return tuple(bound_scalings)


def _split_into_runs(
    context: click.Context, option_name: str, entry_parameters: Sequence[str]
) -> list[list[_Occurrence]]:
    """Return alternating runs of the option's values and of entries, ignoring other options."""
    value_counts = Counter[str]()
    occurrences = []
    for name in context.meta[_ORDER_KEY]:
        if name == option_name or name in entry_parameters:
            occurrences.append(_Occurrence(name, value_counts[name]))
            value_counts[name] += 1
    runs = itertools.groupby(occurrences, lambda item: item.parameter == option_name)
    return [list(run) for _, run in runs]


def _pair_runs(runs: list[list[_Occurrence]]) -> list[tuple[list[_Occurrence], list[_Occurrence]]]:
    """Return the runs two at a time. An odd last run is paired with an empty one."""
    return list(zip(runs[::2], [*runs[1::2], []], strict=False))


def _get_api_order(entry: _Occurrence) -> tuple[int, int]:
    return _ENTRY_PARAMETERS.index(entry.parameter), entry.value_index
