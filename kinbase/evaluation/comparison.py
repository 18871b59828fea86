"""Compare systems on the same rows. Systems that share a label are seeds of one method."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from kinbase.errors import ArgumentError, TableError, format_option
from kinbase.evaluation.assessment import Assessment, nest_metrics
from kinbase.evaluation.results import MethodResult, PairedDifference, TrackResult
from kinbase.metrics.bootstrap import BootstrapEstimates


def resolve_labels(sources: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return a label for each system.

    Args:
        sources: Each system's path or registry name.
        names: The user's labels. If it is empty, a label is the shortest suffix that
            distinguishes its source, with a counter for a repeated source.
    """
    if names:
        labels = [" ".join(name.split()) for name in names]
        if len(labels) != len(sources) or not all(labels):
            raise ArgumentError(
                f"{format_option('name')} needs a non-empty label for each of the {len(sources)} "
                f"entries; got {labels}."
            )
        return labels
    paths = [PurePath(source).parts or (source,) for source in sources]
    labels = []
    for index, path in enumerate(paths):
        label = PurePath(*_find_unique_suffix(path, paths)).as_posix()
        occurrence = paths[: index + 1].count(path)
        labels.append(label if occurrence == 1 else f"{label} ({occurrence})")
    return labels


def _find_unique_suffix(path: tuple[str, ...], paths: list[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the fewest trailing components of `path` with which no different path ends."""
    other_paths = [other for other in paths if other != path]
    for length in range(1, len(path)):
        if all(other[-length:] != path[-length:] for other in other_paths):
            return path[-length:]
    return path


def group_by_label(assessments: Sequence[Assessment]) -> dict[str, list[Assessment]]:
    """Return the runs of each method, in the order of first appearance."""
    runs_by_label: dict[str, list[Assessment]] = {}
    for assessment in assessments:
        runs_by_label.setdefault(assessment.label, []).append(assessment)
    return runs_by_label


def combine_assessments(
    track_name: str, assessments: Sequence[Assessment], baseline_name: str | None = None
) -> TrackResult:
    """Return one system's result, or several with their paired differences from a baseline.

    Args:
        track_name: The `track` of the result.
        assessments: The systems, in the order of the result.
        baseline_name: The label of the baseline. By default, the first.
    """
    if len(assessments) == 1:
        return {"track": track_name, **assessments[0].result}
    runs_by_label = group_by_label(assessments)
    baseline = runs_by_label[baseline_name or assessments[0].label][0]
    others = [assessment for assessment in assessments if assessment is not baseline]
    for other in others:
        _check_same_rows(other, baseline)
    differences: list[PairedDifference] = [
        {
            "model": other.system.name,
            "against": baseline.system.name,
            **nest_metrics(other.estimates.subtract(baseline.estimates)),
        }
        for other in others
    ]
    return {
        "track": track_name,
        "models": [assessment.result for assessment in assessments],
        "differences": differences,
        "baseline": baseline.label,
        "methods": _summarize_methods(runs_by_label, baseline.label),
    }


def _check_same_rows(assessment: Assessment, baseline: Assessment) -> None:
    has_same_labels = np.array_equal(assessment.labels, baseline.labels)
    if not has_same_labels or not np.array_equal(assessment.row_families, baseline.row_families):
        raise TableError(
            f"{assessment.system.name} and {baseline.system.name} do not score the same rows, as "
            "when one scores members and the other their images: compare them on a list of images."
        )


def _summarize_methods(
    runs_by_label: dict[str, list[Assessment]], baseline_name: str
) -> list[MethodResult]:
    """Average each method's runs, and subtract the baseline's average."""
    means = [
        BootstrapEstimates.average([run.estimates for run in runs])
        for runs in runs_by_label.values()
    ]
    baseline = means[[*runs_by_label].index(baseline_name)]
    return [
        {
            "name": label,
            "seeds": len(runs),
            "transductive": any(run.result.get("transductive") for run in runs),
            "optimistic": list(
                dict.fromkeys(choice for run in runs for choice in run.result.get("optimistic", ()))
            ),
            "shortfalls": _summarize_shortfalls(runs),
            **({"by": runs[0].result["by"]} if "by" in runs[0].result else {}),
            **nest_metrics(mean, runs[0].row_counts),
            "difference": {} if mean is baseline else nest_metrics(mean.subtract(baseline)),
        }
        for (label, runs), mean in zip(runs_by_label.items(), means, strict=True)
    ]


def _summarize_shortfalls(runs: Sequence[Assessment]) -> list[str]:
    """Return each distinct shortfall of a method's runs, with a count if only some have it."""
    run_counts = Counter(text for run in runs for text in run.result.get("shortfalls", ()))
    return [
        text if run_count == len(runs) else f"{text} ({run_count} of {len(runs)} seeds)"
        for text, run_count in run_counts.items()
    ]
