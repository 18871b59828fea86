"""The metrics of the verification tracks: pairs and triplets."""

from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kinbase.data.trials.breakdowns import RowGroups
from kinbase.data.trials.lists import TrialList
from kinbase.data.trials.subsets import compute_verification_subsets
from kinbase.evaluation.assessment import Assessment, EvaluatedSystem, describe_system, nest_metrics
from kinbase.evaluation.decisions import Decisions
from kinbase.evaluation.hard_negatives import HardNegativeEvaluator, ScoringContext
from kinbase.evaluation.optimism import ListIdentity, find_reused_choices
from kinbase.evaluation.results import Metrics, SystemResult
from kinbase.metrics.bootstrap import (
    BootstrapEstimates,
    MetricPath,
    MetricValues,
    Resampling,
    bootstrap_metrics,
    cluster_rows,
)
from kinbase.metrics.deviation import compute_sample_deviation
from kinbase.metrics.reweighting import BinnedSums, RankedRows, WeightedRoc
from kinbase.metrics.sample_sizes import compute_verification_sample_sizes

_REPORTED_FPRS = (0.001, 0.01, 0.1, 0.2)


class VerificationEvaluator:
    """Assesses any number of systems on one labelled list, with the same resamples.

    Args:
        trial_list: Labelled pairs or triplets.
        root: The directory of faces, to identify spouses; None if there is none.
        resampling: The settings of the bootstrap.
        group_by_family: The group of each family, to add metrics within each group.
        column_groups: The user's breakdowns of the rows, by name.
    """

    def __init__(
        self,
        trial_list: TrialList,
        root: Path | None,
        resampling: Resampling,
        group_by_family: Mapping[str, str] | None = None,
        column_groups: Mapping[str, RowGroups] | None = None,
    ) -> None:
        self._column_names = [*(column_groups or ())]
        self._breakdowns = _build_breakdowns(trial_list, column_groups or {})
        self._trial_list = trial_list
        self._resampling = resampling
        self._hard_negative_evaluator = HardNegativeEvaluator(
            trial_list, group_by_family, resampling
        )
        self._row_families = self._hard_negative_evaluator.row_families
        self._cluster_families, self._row_clusters = cluster_rows(self._row_families)
        self._subsets = compute_verification_subsets(trial_list, root)
        self._list_identity = ListIdentity(
            trial_list.faces.get_families(), cache(trial_list.compute_fingerprint)
        )

    def assess(
        self,
        system: EvaluatedSystem,
        scores: np.ndarray | None,
        decisions: Decisions,
        scoring_context: ScoringContext | None = None,
        masked_scores: Mapping[str, np.ndarray] | None = None,
    ) -> Assessment:
        """Compute all metrics of one system, with confidence intervals.

        Args:
            system: The model or predictions file.
            scores: The score of each row; None for a file of decisions.
            decisions: The decision for each row.
            scoring_context: For a model, the means to score sampled hard negatives.
            masked_scores: For each masked region, the score of each row.
        """
        calculator = _MetricCalculator(
            self._trial_list,
            scores,
            decisions.is_kin,
            self._row_clusters,
            self._subsets,
            self._breakdowns,
        )
        hard_negatives = self._hard_negative_evaluator.evaluate(scores, decisions, scoring_context)
        list_estimates = bootstrap_metrics(
            calculator.compute_metrics,
            self._cluster_families,
            self._resampling,
            compute_sample_sizes=partial(calculator.compute_sample_sizes, self._row_families),
        )
        estimates = BootstrapEstimates.merge([list_estimates, *hard_negatives.estimates])
        row_counts = calculator.count_rows() | hard_negatives.row_counts
        for region, region_scores in (masked_scores or {}).items():
            region_estimates = self._estimate_masked_auc(region, region_scores, list_estimates)
            estimates = BootstrapEstimates.merge([estimates, region_estimates])
            row_counts["by_mask", region] = len(region_scores)
        metrics = nest_metrics(estimates, row_counts)
        if self._column_names:
            metrics["by"] = self._column_names

        caveat = self._trial_list.faces.dataset.caveat
        notes = [caveat] if caveat else []
        notes += hard_negatives.notes
        reused_choices = find_reused_choices(system.disclosure, self._list_identity)
        if overlap := decisions.fitting_overlap:
            reused_choices["threshold"] = overlap
        thresholds = decisions.thresholds
        result: SystemResult = {
            **describe_system(system, estimates, self._row_families, reused_choices, notes),
            **metrics,
            **summarize_folds(metrics),
            "auc": metrics.get("auc"),
            "threshold": thresholds.overall if thresholds else None,
            "thresholds_by_type": thresholds.by_type if thresholds else {},
            "threshold_source": decisions.threshold_source,
            "threshold_fitted_here": decisions.is_fitted_on_same_rows,
        }
        labels = self._trial_list.require_labels()
        return Assessment(system, estimates, result, scores, labels, self._row_families, row_counts)

    def _estimate_masked_auc(
        self, region: str, scores: np.ndarray, unmasked: BootstrapEstimates
    ) -> BootstrapEstimates:
        """Return the AUC of `scores`, and its paired difference from the `unmasked` AUC."""
        rows = RankedRows(scores, self._trial_list.require_labels(), self._row_clusters)
        masked = bootstrap_metrics(
            lambda weights: {("auc",): float(WeightedRoc(rows, weights).compute_aucs()[0])},
            self._cluster_families,
            self._resampling,
            compute_sample_sizes=lambda: unmasked.sample_sizes,
        )
        parts = {"auc": masked, "auc_change": masked.subtract(unmasked)}
        paths: dict[MetricPath, BootstrapEstimates] = {
            ("by_mask", region, metric): part for metric, part in parts.items()
        }
        return BootstrapEstimates(
            {path: part.values["auc",] for path, part in paths.items()},
            {path: part.replicates["auc",] for path, part in paths.items()},
            dict.fromkeys(paths, unmasked.sample_sizes["auc",]),
        )


def summarize_folds(metrics: Metrics) -> SystemResult:
    """Return the result key `fold_accuracy`, or no key for a list without folds."""
    accuracies = [fold["accuracy"] for fold in metrics.get("by_fold", {}).values()]
    if not accuracies:
        return {}
    deviation = compute_sample_deviation(accuracies) if len(accuracies) > 1 else None
    return {"fold_accuracy": {"mean": float(np.mean(accuracies)), "std": deviation}}


class _Breakdown(NamedTuple):
    """A partition of the rows by the values of one column."""

    key: str  # in the result, such as "by_type"
    group_names: list[str]
    group_indices: np.ndarray  # each row's index in `group_names`


def _build_breakdowns(
    trial_list: TrialList, column_groups: Mapping[str, RowGroups]
) -> list[_Breakdown]:
    breakdowns = []
    for key, column in {"by_type": trial_list.types, "by_fold": trial_list.folds}.items():
        if column is not None:
            values = column.astype(str)
            groups = RowGroups.from_values(np.where(values == "", "untyped", values))
            breakdowns.append(_Breakdown(key, *groups))
    for name, groups in column_groups.items():
        prefix = f"{name}: " if len(column_groups) > 1 else ""
        group_names = [prefix + group_name for group_name in groups.names]
        breakdowns.append(_Breakdown("by_column", group_names, groups.indices))
    return breakdowns


class _MetricCalculator:
    """Computes every metric for any cluster weights, on the whole list and on each subset of it."""

    def __init__(
        self,
        trial_list: TrialList,
        scores: np.ndarray | None,
        is_kin: np.ndarray,
        row_clusters: np.ndarray,
        subsets: dict[str, np.ndarray],
        breakdowns: list[_Breakdown],
    ) -> None:
        self._labels = trial_list.require_labels()
        self._class_sizes = np.bincount(self._labels)
        self._class_weights = BinnedSums(row_clusters, self._labels, 2)
        self._subset_masks: dict[MetricPath, np.ndarray] = {
            (): np.ones(len(trial_list), bool),
            **{(name,): mask for name, mask in subsets.items()},
        }
        self._breakdowns = breakdowns
        self._subset_calculators = {
            path: [
                _PartitionCalculator(self._labels, scores, is_kin, row_clusters, mask, breakdown)
                for breakdown in (None, *self._breakdowns)
            ]
            for path, mask in self._subset_masks.items()
            if not (path and mask.all())  # such a subset has the metrics of the whole list
        }

    def count_rows(self) -> dict[MetricPath, int]:
        """Return the number of rows in each subset, and in each group of its breakdowns."""
        row_counts = {}
        for subset_path, mask in self._subset_masks.items():
            row_counts[subset_path] = int(mask.sum())
            for breakdown in self._breakdowns:
                group_sizes = np.bincount(breakdown.group_indices, mask)
                for name, size in zip(breakdown.group_names, group_sizes, strict=True):
                    row_counts[*subset_path, breakdown.key, name] = int(size)
        return row_counts

    def compute_sample_sizes(self, row_families: np.ndarray) -> MetricValues:
        """Return the effective number of families behind each metric of `compute_metrics`."""
        sample_sizes: MetricValues = {}
        for subset_path, mask in self._subset_masks.items():
            rows = np.flatnonzero(mask)
            labels = self._labels[rows]
            compute_sizes = partial(compute_verification_sample_sizes, row_families[rows], labels)
            overall_sizes = compute_sizes(np.zeros(len(rows), int), group_count=1)
            for metric, [size] in overall_sizes.items():
                sample_sizes[*subset_path, metric] = size
            for max_fpr in _REPORTED_FPRS:
                # No resample can show the uncertainty of an FPR that one non-kin row exceeds.
                is_resolved = max_fpr * (labels == 0).sum() >= 1
                size = overall_sizes["tpr_at_fpr"][0] if is_resolved else 0
                sample_sizes[*subset_path, "tpr_at_fpr", str(max_fpr)] = size
            for key, group_names, group_indices in self._breakdowns:
                for metric, sizes in compute_sizes(group_indices[rows], len(group_names)).items():
                    for name, size in zip(group_names, sizes, strict=True):
                        sample_sizes[*subset_path, key, name, metric] = size
        return sample_sizes

    def compute_metrics(self, cluster_weights: np.ndarray) -> MetricValues:
        # The list's author fixed the fraction of kin, so each class keeps its total weight.
        class_scales = self._class_sizes / self._class_weights.compute_sums(cluster_weights)
        values_by_subset = {
            subset_path: {
                path: value
                for calculator in calculators
                for path, value in calculator.compute_metrics(cluster_weights, class_scales).items()
            }
            for subset_path, calculators in self._subset_calculators.items()
        }
        return {
            (*subset_path, *path): value
            for subset_path in self._subset_masks
            for path, value in values_by_subset.get(subset_path, values_by_subset[()]).items()
        }


class _PartitionCalculator:
    """Computes the metrics of the rows in `mask`: in each group of `breakdown`, or else overall."""

    def __init__(
        self,
        labels: np.ndarray,
        scores: np.ndarray | None,
        is_kin: np.ndarray,
        row_clusters: np.ndarray,
        mask: np.ndarray,
        breakdown: _Breakdown | None,
    ) -> None:
        self._is_overall = breakdown is None
        self._group_paths: list[MetricPath] = [()]
        group_indices = np.zeros(mask.sum(), int)
        if breakdown:
            self._group_paths = [(breakdown.key, name) for name in breakdown.group_names]
            group_indices = breakdown.group_indices[mask]
        group_count = len(self._group_paths)
        labels = labels[mask]
        row_clusters = row_clusters[mask]
        class_indices = 2 * group_indices + labels
        self._has_class = np.bincount(class_indices, minlength=2 * group_count).reshape(-1, 2) > 0
        is_correct = is_kin[mask] == labels
        self._outcomes = BinnedSums(row_clusters, 2 * class_indices + is_correct, 4 * group_count)
        self._ranked_rows = None
        if scores is not None:
            self._ranked_rows = RankedRows(
                scores[mask], labels, row_clusters, group_indices, group_count
            )

    def compute_metrics(
        self, cluster_weights: np.ndarray, class_scales: np.ndarray
    ) -> MetricValues:
        """Compute the metrics. `class_scales` has a factor for the weights of each label."""
        # The axes are the group, the label, and whether the decision is correct.
        outcomes = self._outcomes.compute_sums(cluster_weights).reshape(-1, 2, 2)
        correct = outcomes[:, :, 1]
        totals = outcomes.sum(2)
        scales = np.where(self._has_class, class_scales, 0)
        values_by_metric: dict[MetricPath, np.ndarray] = {
            ("accuracy",): (scales * correct).sum(1) / (scales * totals).sum(1),
            ("tpr",): correct[:, 1] / totals[:, 1],
            ("fpr",): 1 - correct[:, 0] / totals[:, 0],
        }
        if self._ranked_rows is not None:
            roc = WeightedRoc(self._ranked_rows, cluster_weights)
            values_by_metric["auc",] = roc.compute_aucs()
            if self._is_overall:
                best_accuracy = roc.compute_best_accuracy(class_scales)
                values_by_metric["best_accuracy",] = np.array([best_accuracy])
                tprs = roc.compute_tprs(_REPORTED_FPRS)
                for max_fpr, tpr in zip(_REPORTED_FPRS, tprs, strict=True):
                    values_by_metric["tpr_at_fpr", str(max_fpr)] = np.array([tpr])
        return {
            (*group_path, *metric_path): value
            for metric_path, values in values_by_metric.items()
            for group_path, value in zip(self._group_paths, values.tolist(), strict=True)
        }
