"""Assess the scores that several splits' models gave, as one system on the whole list."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kinbase.calibration.thresholds import Thresholds
from kinbase.data.trials.lists import Task, TrialList
from kinbase.evaluation.assessment import Assessment, EvaluatedSystem, nest_metrics
from kinbase.evaluation.decisions import Decisions
from kinbase.evaluation.results import RunStatistics, SystemResult
from kinbase.evaluation.retrieval import RetrievalEvaluator
from kinbase.evaluation.verification import VerificationEvaluator
from kinbase.experiments.protocols import Protocol
from kinbase.experiments.scoring import SEARCH_LIST, RunScores
from kinbase.metrics.bootstrap import Resampling


class ProtocolEvaluator:
    """Assesses any number of runs on the lists of `protocol`, with the same resamples."""

    def __init__(self, protocol: Protocol, resampling: Resampling) -> None:
        self._protocol = protocol
        root = protocol.test_root
        self._evaluators = {
            task: VerificationEvaluator(trials, root, resampling)
            for task, trials in protocol.test_lists.items()
        }
        search = protocol.search
        self._search_evaluator = search and RetrievalEvaluator(
            search.probes, search.gallery, root, resampling
        )

    def assess(self, name: str, run: RunScores) -> dict[str, Assessment]:
        """Return the assessment of each list, labelled `name`."""
        assessments: dict[str, Assessment] = {
            task: self._assess_trials(name, run, task) for task in self._evaluators
        }
        if self._search_evaluator:
            system = _describe_system(name, run, SEARCH_LIST)
            assessments[SEARCH_LIST] = self._search_evaluator.assess(
                system, run.scores[SEARCH_LIST]
            )
        return {
            list_name: _add_disclosures(assessment, run.split_results[list_name]).with_label(name)
            for list_name, assessment in assessments.items()
        }

    def _assess_trials(self, name: str, run: RunScores, task: Task) -> Assessment:
        protocol = self._protocol
        trials = protocol.test_lists[task]
        scores = run.scores[task]
        split_results = run.split_results[task]
        row_thresholds = np.zeros(len(trials))
        offsets = np.zeros(len(trials))
        for split, result in zip(protocol.splits, split_results, strict=True):
            rows = split.test_rows[task]
            thresholds = Thresholds(result["threshold"] or 0, result["thresholds_by_type"])
            types = None if trials.types is None else trials.types[rows]
            row_thresholds[rows] = thresholds.get_row_thresholds(len(rows), types)
            offsets[rows] = thresholds.overall
        is_kin = scores >= row_thresholds
        if len({result["model"] for result in split_results}) > 1:
            # Each model has its own scale. Aligning the thresholds lets them share one ROC curve.
            scores = scores - offsets + offsets.mean()
        decisions = Decisions(
            is_kin,
            row_thresholds,
            split_results[0]["threshold_source"],
            thresholds if len(split_results) == 1 else None,
        )
        system = _describe_system(name, run, task)
        assessment = self._evaluators[task].assess(system, scores, decisions)
        if trials.folds is None:
            return assessment
        averages = {
            "auc": float(np.mean([result["auc"] or 0 for result in split_results])),
            "accuracy": _average_accuracy(trials, is_kin, protocol.is_standard),
        }
        return _replace_metrics(assessment, averages)


def _describe_system(name: str, run: RunScores, list_name: str) -> EvaluatedSystem:
    results = run.split_results[list_name]
    statistics = RunStatistics(
        missed_faces=sum(result["missed_faces"] for result in results),
        rows_without_face=sum(result["rows_without_face"] for result in results),
        transductive=results[0]["transductive"],
    )
    return EvaluatedSystem(name, statistics, training_history=run.history)


def _add_disclosures(assessment: Assessment, split_results: Sequence[SystemResult]) -> Assessment:
    """Add the marks and notes that each split's model has on its own rows."""
    result = assessment.result.copy()
    for key in ("optimistic", "shortfalls", "notes"):
        items = (item for source in (result, *split_results) for item in source[key])
        result[key] = list(dict.fromkeys(items))
    return replace(assessment, result=result)


def _average_accuracy(trials: TrialList, is_kin: np.ndarray, by_type: bool) -> float:
    """Return the mean accuracy of the folds; with `by_type`, of each type within each fold."""
    groups = np.asarray(trials.folds).astype(str)
    if by_type and trials.types is not None:
        groups = np.char.add(groups, trials.types)
    _, group_indices = np.unique(groups, return_inverse=True)
    correct_counts = np.bincount(group_indices, is_kin == trials.require_labels())
    return float(np.mean(correct_counts / np.bincount(group_indices)))


def _replace_metrics(assessment: Assessment, metrics: dict[str, float]) -> Assessment:
    """Replace overall metrics, and shift their bootstrap distributions with them."""
    values = dict(assessment.estimates.values)
    replicates = dict(assessment.estimates.replicates)
    for metric, value in metrics.items():
        replicates[metric,] = np.clip(replicates[metric,] + value - values[metric,], 0, 1)
        values[metric,] = value
    estimates = replace(assessment.estimates, values=values, replicates=replicates)
    result: SystemResult = {**assessment.result, **nest_metrics(estimates, assessment.row_counts)}
    return replace(assessment, estimates=estimates, result=result)
