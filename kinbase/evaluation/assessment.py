"""The system under evaluation, and the assessment that verification and retrieval both return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from kinbase.evaluation.optimism import Overlap, describe_optimism
from kinbase.evaluation.results import Metrics, RunStatistics, SystemResult
from kinbase.metrics.bootstrap import BootstrapEstimates, MetricPath

if TYPE_CHECKING:
    from kinbase.models.disclosure import Disclosure
    from kinbase.models.loading import LoadedModel
    from kinbase.models.metadata import EpochRecord

_MIN_FAMILIES_FOR_INTERVALS = 30
_OMITTED_INTERVALS_NOTE = (
    "Intervals are omitted where the sample is too small, or no resample changes the figure."
)


@dataclass(frozen=True)
class EvaluatedSystem:
    """A model or a predictions file, with everything that is known about it except its scores."""

    name: str
    statistics: RunStatistics = field(default_factory=RunStatistics)
    notes: Sequence[str] = ()
    training_history: Sequence[EpochRecord] = ()
    disclosure: Disclosure | None = None

    @classmethod
    def from_model(
        cls, model: LoadedModel, statistics: RunStatistics, notes: Sequence[str]
    ) -> Self:
        """Describe `model`, given the `statistics` and `notes` of running it on a list."""
        return cls(model.name, statistics, notes, model.training_curve, model.disclosure)


@dataclass(frozen=True)
class Assessment:
    """One system's result, with the data that comparisons and plots need.

    Attributes:
        system: The model or predictions file.
        estimates: Its metrics with their bootstrap distributions.
        result: The dictionary that the API returns.
        scores: The flattened scores; None for a file of decisions.
        labels: For each score, whether it is of kin.
        row_families: The indices of the two families that each row is resampled by. Shape (N, 2).
        row_counts: The number of rows behind each section of `result`.
        first_hit_ranks: In retrieval, the 1-based rank of each probe's first relative.
    """

    system: EvaluatedSystem
    estimates: BootstrapEstimates
    result: SystemResult
    scores: np.ndarray | None
    labels: np.ndarray
    row_families: np.ndarray
    row_counts: Mapping[MetricPath, int]
    first_hit_ranks: np.ndarray | None = None

    @property
    def label(self) -> str:
        """The system's name in tables and plots."""
        return self.result.get("name", self.system.name)

    def with_label(self, label: str) -> Assessment:
        """Return a copy whose name in tables and plots is `label`."""
        return replace(self, result={**self.result, "name": label})


def nest_metrics(
    estimates: BootstrapEstimates, row_counts: Mapping[MetricPath, int] | None = None
) -> Metrics:
    """Return `estimates.to_dict(row_counts)` with the type of a track's metrics."""
    return cast(Metrics, estimates.to_dict(row_counts))


def describe_system(
    system: EvaluatedSystem,
    estimates: BootstrapEstimates,
    row_families: np.ndarray,
    reused_choices: Mapping[str, Overlap],
    notes: Sequence[str],
) -> SystemResult:
    """Return the result keys that all tracks share.

    Args:
        system: The model or predictions file.
        estimates: Its metrics.
        row_families: The indices of each row's two families. Shape (N, 2).
        reused_choices: What was selected on these rows, or on others of their families.
        notes: The track's notes, which come first.
    """
    family_count = int(row_families.max()) + 1
    shortfalls = system.disclosure.describe_shortfalls() if system.disclosure else []
    all_notes = [*notes, *describe_optimism(reused_choices, system.disclosure)]
    if shortfalls:
        all_notes.append(format_shortfall_note(shortfalls))
    all_notes += _describe_intervals(estimates, family_count)
    return {
        "model": system.name,
        "families": family_count,
        "notes": [*all_notes, *system.notes],
        "optimistic": list(reused_choices),
        "shortfalls": shortfalls,
        **system.statistics,
    }


def format_shortfall_note(shortfalls: Sequence[str]) -> str:
    """Return the sentence that reports a model's `shortfalls`."""
    return f"Less than the recipe trains: {'; '.join(shortfalls)}."


def _describe_intervals(estimates: BootstrapEstimates, family_count: int) -> list[str]:
    """Return notes on the intervals that are unreliable or omitted."""
    if not any(len(replicates) for replicates in estimates.replicates.values()):
        return []
    notes = []
    if family_count < _MIN_FAMILIES_FOR_INTERVALS:
        notes.append(f"With only {family_count} families, the intervals are too narrow to rely on.")
    defined_paths = (path for path, value in estimates.values.items() if np.isfinite(value))
    if not all(map(estimates.compute_interval, defined_paths)):
        notes.append(_OMITTED_INTERVALS_NOTE)
    return notes
