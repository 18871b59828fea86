"""A track's result as tables of text, for both the terminal and the HTML report."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple, override

from kinbase.evaluation.reporting.formatting import (
    METRIC_LABELS,
    MISSING_VALUE,
    ResultSection,
    format_metric,
    get_section,
    list_group_names,
)
from kinbase.evaluation.reporting.marks import add_marks
from kinbase.metrics.bootstrap import MetricPath

_HEADLINE_METRICS = ("auc", "accuracy", "map", "rank5")
_BREAKDOWN_METRICS = ("accuracy", "auc", "tpr", "fpr", "auc_change")
_BREAKDOWN_NOUNS = {"by_type": "type", "by_fold": "fold", "by_mask": "masked region"}
_SUBSET_TITLES = {
    "without_same_photo": "Without same-photo rows",
    "without_spouses": "Without spouses",
}
_HARD_NEGATIVE_METRICS = {
    "AUC": ("auc",),
    "TPR": ("tpr",),
    "FPR": ("fpr",),
    "verify's AUC": ("verify", "auc"),
    "verify's TPR": ("verify", "tpr"),
    "verify's FPR": ("verify", "fpr"),
    "verify's Cllr": ("verify", "cllr"),
}
# In characters, without the column of method names.
TERMINAL_TABLE_WIDTH = 84
_PAGE_TABLE_WIDTH = 170
_COLUMN_PADDING = 2

# The path of each metric in a table, by its label.
type _LabeledPaths = dict[str, MetricPath]


@dataclass(frozen=True)
class Table:
    """A titled table of formatted cells."""

    title: str
    header: list[str]
    rows: list[list[str]]


def build_tables(result: ResultSection, max_width: int = _PAGE_TABLE_WIDTH) -> list[Table]:
    """Return all tables of a `TrackResult`, the main one first. Wider ones are split."""
    if "methods" in result:
        return _ComparisonLayout(result["methods"], max_width).build_tables()
    return _SingleSystemLayout([result], max_width).build_tables()


class _Layout(ABC):
    """Chooses which tables a result has. Subclasses arrange their rows and columns."""

    def __init__(self, methods: list[ResultSection], max_width: int) -> None:
        self._methods = methods
        self._max_width = max_width
        self._first_method = methods[0]

    @abstractmethod
    def _tabulate_metrics(
        self, title: str, paths: _LabeledPaths, has_headline: bool
    ) -> list[Table]:
        """Tabulate `paths`. With `has_headline`, the headline metrics are in the first table."""

    @abstractmethod
    def _tabulate_breakdown(self, key: str, noun: str, row_counts: dict[str, int]) -> list[Table]:
        """Tabulate the groups of `row_counts` under the result key `key`. Each is a `noun`."""

    def build_tables(self) -> list[Table]:
        first_method = self._first_method
        overall_paths = self._list_overall_metrics()
        row_noun = "probes" if "map" in first_method else "rows"
        title = f"All {first_method['rows']:,} {row_noun}"
        if "intervals" in first_method:
            title += ", with 95% intervals"
        tables = self._tabulate_metrics(title, self._drop_absent(overall_paths), has_headline=True)
        by = first_method.get("by", ())
        nouns = {"by_column": by[0] if len(by) == 1 else "column", **_BREAKDOWN_NOUNS}
        for key, noun in nouns.items():
            if method := next((method for method in self._methods if key in method), None):
                groups = {name: method[key][name]["rows"] for name in list_group_names(method, key)}
                tables += self._tabulate_breakdown(key, noun, groups)
        tables += self._build_hard_negative_tables()
        return tables + self._build_subset_tables(overall_paths)

    def _list_overall_metrics(self) -> _LabeledPaths:
        paths: _LabeledPaths = {label: (key,) for key, label in METRIC_LABELS.items()}
        for key in self._first_method:
            if key.startswith("rank"):
                paths[f"Rank@{key.removeprefix('rank')}"] = (key,)
        for key in self._list_keys("tpr_at_fpr"):
            if key not in ("intervals", "sd"):
                paths[f"TPR at FPR {key}"] = ("tpr_at_fpr", key)
        return paths

    def _build_hard_negative_tables(self) -> list[Table]:
        conditions: _LabeledPaths = {"Against similar-looking strangers": ("similar_strangers",)}
        for group_name in self._list_keys("by_group"):
            conditions[f"Within the group {group_name}"] = ("by_group", group_name)
        tables = []
        for title, prefix in conditions.items():
            paths = {label: (*prefix, *path) for label, path in _HARD_NEGATIVE_METRICS.items()}
            if present_paths := self._drop_absent(paths):
                tables += self._tabulate_metrics(title, present_paths, has_headline=False)
        return tables

    def _build_subset_tables(self, overall_paths: _LabeledPaths) -> list[Table]:
        """Return the main table of each subset that differs from the whole list."""
        total_row_count = self._first_method["rows"]
        tables = []
        for key, title in _SUBSET_TITLES.items():
            if key not in self._first_method:
                continue
            row_count = self._first_method[key].get("rows")
            if row_count == total_row_count:
                continue
            suffix = ""
            if row_count is not None:
                suffix = f" ({row_count:,} rows, {total_row_count - row_count:,} left out)"
            paths = self._drop_absent(
                {label: (key, *path) for label, path in overall_paths.items()}
            )
            tables.append(self._tabulate_metrics(title + suffix, paths, has_headline=True)[0])
        return tables

    def _drop_absent(self, paths: _LabeledPaths) -> _LabeledPaths:
        """Keep the metrics that at least one method has."""
        return {
            label: path
            for label, path in paths.items()
            if any(format_metric(method, path) != MISSING_VALUE for method in self._methods)
        }

    def _list_keys(self, section_key: str) -> list[str]:
        """Return the distinct keys that the methods have under `section_key`, in order."""
        keys = (key for method in self._methods for key in get_section(method, (section_key,)))
        return list(dict.fromkeys(keys))


class _SingleSystemLayout(_Layout):
    """A row for each metric, with its confidence interval."""

    @override
    def _tabulate_metrics(
        self, title: str, paths: _LabeledPaths, has_headline: bool
    ) -> list[Table]:
        result = self._first_method
        rows = [[label, format_metric(result, path)] for label, path in paths.items()]
        name = add_marks(result.get("name", result["model"]), result)
        return [Table(title, ["Figure", name], rows)]

    @override
    def _tabulate_breakdown(self, key: str, noun: str, row_counts: dict[str, int]) -> list[Table]:
        groups = self._first_method[key]
        metrics = [
            metric
            for metric in _BREAKDOWN_METRICS
            if any(metric in group for group in groups.values())
        ]
        header = [
            f"{noun[:1].upper()}{noun[1:]} (rows)",
            *(METRIC_LABELS[metric] for metric in metrics),
        ]
        rows = []
        for name, row_count in row_counts.items():
            cells = [format_metric(groups[name], (metric,)) for metric in metrics]
            rows.append([f"{name} ({row_count:,})", *cells])
        return [Table(f"By {noun}", header, rows)]


class _Column(NamedTuple):
    label: str
    cells: list[str]  # one for each method

    @property
    def width(self) -> int:
        return _COLUMN_PADDING + max(len(text) for text in (self.label, *self.cells))


class _ComparisonLayout(_Layout):
    """A row for each method. Only the headline metrics have room for confidence intervals."""

    @override
    def _tabulate_metrics(
        self, title: str, paths: _LabeledPaths, has_headline: bool
    ) -> list[Table]:
        if not has_headline:
            return self._build_compact_tables(title, paths)
        columns = []
        other_paths = {}
        for label, path in paths.items():
            if path[-1] not in _HEADLINE_METRICS:
                other_paths[label] = path
                continue
            cells = [format_metric(method, path) for method in self._methods]
            columns.append(_Column(label, cells))
            if len(self._methods) > 1:
                differences = [
                    format_metric(method["difference"], path, signed=True)
                    for method in self._methods
                ]
                columns.append(_Column("Paired difference", differences))
        headline_table = self._build_table(title, columns)
        return [headline_table, *self._build_compact_tables("Other figures", other_paths)]

    @override
    def _tabulate_breakdown(self, key: str, noun: str, row_counts: dict[str, int]) -> list[Table]:
        tables = []
        for metric in _BREAKDOWN_METRICS:
            paths = self._drop_absent(
                {f"{name} ({count:,})": (key, name, metric) for name, count in row_counts.items()}
            )
            tables += self._build_compact_tables(f"{METRIC_LABELS[metric]} by {noun} (rows)", paths)
        return tables

    def _build_compact_tables(self, title: str, paths: _LabeledPaths) -> list[Table]:
        """Split the columns evenly among enough tables to keep each within the maximum width."""
        if not paths:
            return []
        columns = [
            _Column(label, [format_metric(method, path, compact=True) for method in self._methods])
            for label, path in paths.items()
        ]
        table_count = math.ceil(sum(column.width for column in columns) / self._max_width)
        columns_per_table = math.ceil(len(columns) / table_count)
        return [
            self._build_table(f"{title}, continued" if index else title, table_columns)
            for index, table_columns in enumerate(batched(columns, columns_per_table))
        ]

    def _build_table(self, title: str, columns: Sequence[_Column]) -> Table:
        rows = []
        for index, method in enumerate(self._methods):
            name = add_marks(method["name"], method)
            rows.append([name, *(column.cells[index] for column in columns)])
        return Table(title, ["Method", *(column.label for column in columns)], rows)
