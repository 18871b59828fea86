"""95% confidence intervals by a cluster bootstrap, since one family's rows are not independent."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np

from kinbase.concurrency import get_worker_count, prefetch_map
from kinbase.errors import ArgumentError, format_option
from kinbase.metrics.deviation import compute_sample_deviation
from kinbase.metrics.sample_sizes import count_effective_families

DEFAULT_RESAMPLE_COUNT = 1000
# In effective families: a smaller sample gets no interval, and a small one an expanded interval.
_MIN_SAMPLE_SIZE = 5
_MIN_LARGE_SAMPLE_SIZE = 30
_TAIL_PROBABILITY = 0.025
_ROUNDING_TOLERANCE = 1e-9
_MIN_THREADED_ROW_COUNT = 20_000  # shorter arrays would keep threads waiting for the GIL

# The keys that lead to a metric in a nested result, such as ("by_type", "bb", "accuracy").
type MetricPath = tuple[str, ...]
type MetricValues = dict[MetricPath, float]


@dataclass(frozen=True)
class Resampling:
    """The settings of a bootstrap. A `resample_count` of 0 gives no confidence intervals."""

    resample_count: int = DEFAULT_RESAMPLE_COUNT
    seed: int = 0

    def __post_init__(self) -> None:
        if self.resample_count < 0:
            raise ArgumentError(
                f"{format_option('resamples')} cannot be negative; got {self.resample_count}."
            )


@dataclass(frozen=True)
class BootstrapEstimates:
    """Point estimates of metrics, with their bootstrap distributions.

    Attributes:
        values: Each metric on the original rows.
        replicates: Each metric in every resample, of shape (resample_count,).
        sample_sizes: The effective number of families behind each metric.
        seed_deviations: For an average over training seeds, each metric's standard deviation.
        exact_paths: For the difference between two equal systems, the metrics that are truly 0.
    """

    values: MetricValues
    replicates: dict[MetricPath, np.ndarray]
    sample_sizes: MetricValues
    seed_deviations: MetricValues = field(default_factory=dict)
    exact_paths: frozenset[MetricPath] = frozenset()

    @classmethod
    def average(cls, runs: Sequence[BootstrapEstimates]) -> BootstrapEstimates:
        """Average the metrics that all `runs` have. They must share their resamples."""
        if len(runs) == 1:
            return runs[0]
        shared_paths = [path for path in runs[0].values if all(path in run.values for run in runs)]
        values_by_path = {path: [run.values[path] for run in runs] for path in shared_paths}
        return cls(
            {path: float(np.mean(values)) for path, values in values_by_path.items()},
            {path: np.mean([run.replicates[path] for run in runs], 0) for path in shared_paths},
            {path: min(run.sample_sizes[path] for run in runs) for path in shared_paths},
            {path: compute_sample_deviation(values) for path, values in values_by_path.items()},
        )

    @classmethod
    def merge(cls, parts: Sequence[BootstrapEstimates]) -> BootstrapEstimates:
        """Combine estimates of different metrics into one."""
        return cls(
            {path: value for part in parts for path, value in part.values.items()},
            {path: values for part in parts for path, values in part.replicates.items()},
            {path: size for part in parts for path, size in part.sample_sizes.items()},
        )

    def subtract(self, baseline: BootstrapEstimates) -> BootstrapEstimates:
        """Return the paired difference from `baseline`, which must have the same resamples."""
        shared_paths = [path for path in self.values if path in baseline.values]
        values = {path: self.values[path] - baseline.values[path] for path in shared_paths}
        sample_sizes = {
            path: min(self.sample_sizes[path], baseline.sample_sizes[path]) for path in shared_paths
        }
        overall_paths = [path for path in shared_paths if len(path) == 1]
        are_equal = all(abs(values[path]) < _ROUNDING_TOLERANCE for path in overall_paths)
        return BootstrapEstimates(
            values,
            {path: self.replicates[path] - baseline.replicates[path] for path in shared_paths},
            sample_sizes,
            exact_paths=frozenset(
                filter(self.compute_interval, overall_paths if are_equal else ())
            ),
        )

    def compute_interval(self, path: MetricPath) -> list[float] | None:
        """Return a metric's 95% interval, or None if the bootstrap cannot estimate it.

        It cannot for a sample of a few families, nor for a metric that hardly any resample changes,
        such as an accuracy without errors.
        """
        replicates = self.replicates[path][np.isfinite(self.replicates[path])]
        sample_size = self.sample_sizes[path]
        if sample_size < _MIN_SAMPLE_SIZE or not len(replicates):
            return None
        tail_probability = _compute_tail_probability(sample_size)
        low, high = np.quantile(replicates, (tail_probability, 1 - tail_probability)).tolist()
        if high - low < _ROUNDING_TOLERANCE and path not in self.exact_paths:
            return None
        return [low, high]

    def to_dict(self, row_counts: Mapping[MetricPath, int] | None = None) -> dict[str, Any]:
        """Nest the finite metrics by their paths, with `intervals` and `sd` beside them.

        Args:
            row_counts: The number of rows behind each section, which is stored as its `rows`.
        """
        result: dict[str, Any] = {}
        for path, value in self.values.items():
            if not np.isfinite(value):
                continue
            section = _ensure_section(result, path[:-1])
            name = path[-1]
            section[name] = float(value)
            if path in self.seed_deviations:
                section.setdefault("sd", {})[name] = self.seed_deviations[path]
            if interval := self.compute_interval(path):
                section.setdefault("intervals", {})[name] = interval
        for path, row_count in (row_counts or {}).items():
            _ensure_section(result, path)["rows"] = row_count
        return result


def _compute_tail_probability(sample_size: float) -> float:
    """Return the fraction of the replicates to cut off at each end of an interval.

    A small sample gets Hesterberg's expanded percentile interval, which is as wide as Student's.
    """
    if sample_size >= _MIN_LARGE_SAMPLE_SIZE:
        return _TAIL_PROBABILITY
    z = NormalDist().inv_cdf(1 - _TAIL_PROBABILITY)
    degrees = sample_size - 1
    # The Cornish-Fisher expansion of Student's quantile avoids the slow import of SciPy.
    t = z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)
    return NormalDist().cdf(-t * (sample_size / degrees) ** 0.5)


def _ensure_section(result: dict[str, Any], path: MetricPath) -> dict[str, Any]:
    """Return the nested dictionary at `path`, creating it if necessary."""
    section = result
    for key in path:
        section = section.setdefault(key, {})
    return section


def cluster_rows(row_families: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group the rows that have the same two families, and so the same weight in every resample.

    Args:
        row_families: The indices of each row's two families, of shape (N, 2).

    Returns:
        The two families of each cluster, of shape (C, 2), and each row's cluster, of shape (N,).
    """
    family_count = int(row_families.max()) + 1
    first_families, second_families = row_families.T.astype(np.int64)
    lower_families = np.minimum(first_families, second_families)
    upper_families = np.maximum(first_families, second_families)
    keys, row_clusters = np.unique(
        lower_families * family_count + upper_families, return_inverse=True
    )
    return np.column_stack(np.divmod(keys, family_count)), row_clusters


def bootstrap_metrics(
    compute_metrics: Callable[[np.ndarray], MetricValues],
    row_families: np.ndarray,
    resampling: Resampling,
    family_count: int | None = None,
    compute_sample_sizes: Callable[[], MetricValues] | None = None,
) -> BootstrapEstimates:
    """Compute metrics on all rows, and again for each resample of the families.

    Args:
        compute_metrics: Maps integer weights of shape (N,) to metrics, always in the same order.
            Several threads may call it at once.
        row_families: The indices of the two families of each row or cluster, of shape (N, 2).
        resampling: The number of resamples and their seed.
        family_count: The number of families to sample from; by default, those of `row_families`.
            Calls with equal `family_count` and `resampling` share their resamples.
        compute_sample_sizes: Returns each metric's effective number of families. By default,
            every metric is taken to depend on all rows.
    """
    family_count = family_count or int(row_families.max()) + 1

    def compute_quietly(weights: np.ndarray) -> MetricValues:
        with np.errstate(invalid="ignore", divide="ignore"):  # a resample may lack a class
            return compute_metrics(weights)

    values = compute_quietly(np.ones(len(row_families), int))
    resamples = _generate_row_weights(row_families, family_count, resampling)
    results: Iterator[MetricValues] = map(compute_quietly, resamples)
    if len(row_families) >= _MIN_THREADED_ROW_COUNT:
        results = prefetch_map(compute_quietly, resamples, get_worker_count())
    resampled_values = [[*result.values()] for result in results]
    replicates = np.array(resampled_values).reshape(resampling.resample_count, len(values)).T
    if not resampling.resample_count:
        sample_sizes = dict.fromkeys(values, 0.0)
    elif compute_sample_sizes:
        sample_sizes = compute_sample_sizes()
    else:
        [size] = count_effective_families(row_families, np.zeros(len(row_families), int), 1)
        sample_sizes = dict.fromkeys(values, float(size))
    return BootstrapEstimates(values, dict(zip(values, replicates, strict=True)), sample_sizes)


def _generate_row_weights(
    row_families: np.ndarray, family_count: int, resampling: Resampling
) -> Iterator[np.ndarray]:
    """Yield each row's multiplicity when the families are sampled with replacement.

    For a row between two families, that is the product of their multiplicities.
    """
    rng = np.random.default_rng(resampling.seed)
    first_families = np.ascontiguousarray(row_families[:, 0])
    # A row within one family takes its second factor from a sentinel whose multiplicity is 1.
    is_within_family = first_families == row_families[:, 1]
    second_families = np.where(is_within_family, family_count, row_families[:, 1])
    for _ in range(resampling.resample_count):
        sampled_families = rng.integers(family_count, size=family_count)
        multiplicities = np.r_[np.bincount(sampled_families, minlength=family_count), 1]
        yield multiplicities.take(first_families) * multiplicities.take(second_families)
