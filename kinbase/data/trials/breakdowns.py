"""The values of `--by`, and the groups of rows that they define.

A value is one or more terms, which `+` crosses. A term is `COLUMN[.STATISTIC][:BINS]`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from kinbase.data.columns import can_parse, check_no_digit_grouping, parse_optional_float
from kinbase.errors import ArgumentError, LimitExceededError, format_option

MISSING_LABEL = "(empty)"

_MAX_GROUP_COUNT = 200
_MAX_UNBINNED_VALUES = 10
_QUANTILE_LEVELS = (0.25, 0.5, 0.75)
_NO_BINS = "values"
# How the numbers of a row's faces, of shape (N, 2) or (N, 3), become the row's.
_STATISTICS: dict[str, Callable[..., np.ndarray]] = {
    "min": np.min,
    "max": np.max,
    "mean": np.mean,
    "gap": np.ptp,
}
_TERM_PATTERN = re.compile(rf"(.*?)(?:\.({'|'.join(_STATISTICS)}))?(?::(.*))?", re.DOTALL)


class Term(NamedTuple):
    """A `column`, and the `statistic` and `bins` that were written after it, or ""."""

    column: str
    statistic: str = ""
    bins: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _TERM_PATTERN.fullmatch(text)
        assert match  # every text matches
        return cls(*(part.strip() for part in match.groups("")))


class RowGroups(NamedTuple):
    """A partition of rows: the groups' `names` in display order, and each row's index in those."""

    names: list[str]
    indices: np.ndarray

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        """Group equal strings, in sorted order."""
        names = np.sort(np.unique_values(values))  # sorting all rows would be slower
        return cls(names.tolist(), np.searchsorted(names, values))


def list_possible_columns(by: Iterable[str]) -> list[str]:
    """Return every column that the values of `by` may refer to."""
    parts = [part for text in by for part in (text, *text.split(","))]
    return [*parts, *(Term.parse(term).column for part in parts for term in part.split("+"))]


def parse_breakdowns(by: Iterable[str], has_column: Callable[[str], bool]) -> dict[str, list[Term]]:
    """Return the terms of each breakdown. A column's whole name is never taken for syntax."""
    breakdowns = {}
    for text in by:
        for part in [text] if ":" in text or has_column(text) else text.split(","):
            terms = [Term(part)] if has_column(part) else [*map(Term.parse, part.split("+"))]
            breakdowns[part.strip()] = terms
    return breakdowns


def group_rows(term: Term, cells: np.ndarray, rows: np.ndarray) -> RowGroups:
    """Group rows by one column. Numbers with more than ten values are binned into quartiles.

    Args:
        term: The column, and how to combine and bin its numbers.
        cells: The column's text, with "" where it is missing.
        rows: Each row's indices in `cells`, of shape (N, 1) for a column of the list, and
            otherwise one for each face.
    """
    texts = RowGroups.from_values(cells)
    numbers = _parse_numbers(texts.names)
    is_binned = numbers is not None and np.isfinite(numbers).sum() > _MAX_UNBINNED_VALUES
    if term.statistic or term.bins not in ("", _NO_BINS) or (is_binned and not term.bins):
        if numbers is None:
            text = next(text for text in texts.names if not can_parse(parse_optional_float, text))
            raise ArgumentError(
                f"{format_option('by')} can combine and bin only numbers, and `{term.column}` "
                f"has {text[:80]!r}: correct that, or remove what follows the column's name."
            )
        check_no_digit_grouping(texts.names, term.column)
        row_numbers = _STATISTICS[term.statistic or "min"](numbers[texts.indices[rows]], axis=1)
        return _bin_numbers(row_numbers, term)
    _check_group_count(len(texts.names), term.column)
    names = [name or MISSING_LABEL for name in texts.names]
    ranks = np.arange(len(names)) if numbers is None else numbers.argsort().argsort()
    sorted_names = [names[index] for index in ranks.argsort()]
    combinations, indices = np.unique(
        np.sort(ranks[texts.indices[rows]]), axis=0, return_inverse=True
    )
    labels = [" / ".join(sorted_names[rank] for rank in dict.fromkeys(row)) for row in combinations]
    # The faces (a, a, b) and (a, b, b) have one label.
    index_by_label = {label: index for index, label in enumerate(dict.fromkeys(labels))}
    return RowGroups([*index_by_label], np.array([*map(index_by_label.get, labels)])[indices])


def cross_groups(partitions: Sequence[RowGroups], name: str) -> RowGroups:
    """Return a group for each combination of the groups of `partitions` that has a row."""
    columns = np.column_stack([partition.indices for partition in partitions])
    combinations, indices = np.unique(columns, axis=0, return_inverse=True)
    _check_group_count(len(combinations), name)
    names = [
        ", ".join(partition.names[index] for partition, index in zip(partitions, row, strict=True))
        for row in combinations
    ]
    return RowGroups(names, indices)


def _check_group_count(group_count: int, name: str) -> None:
    if group_count > _MAX_GROUP_COUNT:
        raise LimitExceededError(
            f"`{name}` has {group_count:,} values; {format_option('by')} supports at most "
            f"{_MAX_GROUP_COUNT}."
        )


def _parse_numbers(texts: Sequence[str]) -> np.ndarray | None:
    """Return NaN for each missing value, or None if any other is not a number."""
    with suppress(ValueError):
        return np.array([*map(parse_optional_float, texts)], float)
    return None


def _bin_numbers(numbers: np.ndarray, term: Term) -> RowGroups:
    """Return the bins that have a row. A bin includes its lower edge."""
    is_missing = np.isnan(numbers)
    values = np.unique(numbers[~is_missing])
    if term.bins == _NO_BINS or (not term.bins and len(values) <= _MAX_UNBINNED_VALUES):
        edges = values[1:]
        labels = [f"{value:.10g}" for value in values]
    else:
        edges = _parse_edges(term) if term.bins else _find_quartiles(numbers[~is_missing])
        texts = [f"{edge:.10g}" for edge in edges]
        inner_labels = (f"{low} to <{high}" for low, high in pairwise(texts))
        labels = [f"<{texts[0]}", *inner_labels, f"≥{texts[-1]}"]
    bins = np.where(is_missing, len(labels), np.searchsorted(edges, numbers, side="right"))
    used_bins, indices = np.unique(bins, return_inverse=True)
    _check_group_count(len(used_bins), term.column)
    labels.append(MISSING_LABEL)
    return RowGroups([labels[index] for index in used_bins], indices)


def _parse_edges(term: Term) -> np.ndarray:
    edges = _parse_numbers(term.bins.split(","))
    if edges is None or np.isnan(edges).any() or (np.diff(edges) <= 0).any():
        raise ArgumentError(
            f"The bins of `{term.column}` must be `{_NO_BINS}` or ascending edges, such as "
            f"{term.column}:18,40; got {term.bins}."
        )
    return edges


def _find_quartiles(numbers: np.ndarray) -> np.ndarray:
    """Return the quartiles, rounded to a hundredth of their range or less so that they print."""
    quartiles = np.quantile(numbers, _QUANTILE_LEVELS, method="higher")
    scale = np.ptp(quartiles) or np.ptp(numbers)
    return np.unique(quartiles.round(2 - int(np.floor(np.log10(scale)))))
