"""Look up metrics in a result dictionary, and format them as text."""

from collections.abc import Iterable, Mapping
from typing import Any

from kinbase.data.relation_types import RELATION_TYPES
from kinbase.metrics.bootstrap import MetricPath

MISSING_VALUE = "–"
METRIC_LABELS = {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "tpr": "TPR",
    "fpr": "FPR",
    "best_accuracy": "Best accuracy (fitted here)",
    "map": "mAP (organisers')",
    "map_usual": "mAP (usual)",
    "auc_change": "Change of AUC",
}

# A `TrackResult`, or any dictionary that is nested in one.
type ResultSection = Mapping[str, Any]


def get_methods(result: ResultSection) -> list[ResultSection]:
    """Return the methods of a comparison, or a list of just `result` for a single system."""
    methods: list[ResultSection] = result.get("methods", [result])
    return methods


def get_section(result: ResultSection, path: MetricPath) -> ResultSection:
    """Return the nested dictionary at `path`, or an empty one if it is absent."""
    section = result
    for key in path:
        section = section.get(key, {})
    return section


def list_group_names(result: ResultSection, key: str) -> list[str]:
    """Return the names of the groups under `key`, such as "by_type", in display order."""
    names = result.get(key, ())
    return sort_group_names(names) if key in ("by_type", "by_fold") else [*names]


def sort_group_names(names: Iterable[str]) -> list[str]:
    """Sort relation types in RFIW's order, then integers by value, then the rest alphabetically."""

    def get_sort_key(name: str) -> tuple[int, int, str]:
        type_index = RELATION_TYPES.index(name) if name in RELATION_TYPES else len(RELATION_TYPES)
        digit_count = len(name) if name.isdigit() else 99
        return type_index, digit_count, name

    return sorted(names, key=get_sort_key)


def format_metric(
    result: ResultSection, path: MetricPath, *, signed: bool = False, compact: bool = False
) -> str:
    """Format a metric with its standard deviation over seeds, or else its confidence interval.

    Args:
        result: The dictionary that `path` starts from.
        path: The keys that lead to the metric. If it is absent, the text is `MISSING_VALUE`.
        signed: Write a plus sign before positive numbers.
        compact: Write three decimals instead of four, and no interval.
    """
    section = get_section(result, path[:-1])
    name = path[-1]
    value = section.get(name)
    if value is None:
        return MISSING_VALUE
    sign = "+" if signed else ""
    decimals = 3 if compact else 4
    text = f"{value:{sign}.{decimals}f}"
    if name in section.get("sd", {}):
        return f"{text} ± {section['sd'][name]:.{decimals}f}"
    if not compact and (interval := section.get("intervals", {}).get(name)):
        low, high = interval
        return f"{text} [{low:{sign}.3f}, {high:{sign}.3f}]"
    return text
