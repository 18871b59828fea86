"""The metrics of family classification: the top-1 and top-5 accuracy over images."""

import numpy as np

from kinbase.data.face_table import FaceTable
from kinbase.data.trials.lists import RetrievalList
from kinbase.evaluation.assessment import Assessment, EvaluatedSystem, describe_system, nest_metrics
from kinbase.evaluation.optimism import ListIdentity, find_reused_choices
from kinbase.evaluation.results import SystemResult
from kinbase.evaluation.verification import summarize_folds
from kinbase.matching.ranking import rank_gallery
from kinbase.metrics.bootstrap import MetricPath, MetricValues, Resampling, bootstrap_metrics

_TOP_RANK = 5


class ClassificationEvaluator:
    """Assesses any number of systems on one list of P probes, with the same resamples.

    Args:
        probes: The probes, with their families.
        true_classes: Each probe's index among the C classes.
        class_count: C.
        other_photo_mask: Whether the gallery lacks all faces of each probe's photo. None if the
            photos are unknown.
        resampling: The settings of the bootstrap.
    """

    def __init__(
        self,
        probes: RetrievalList,
        true_classes: np.ndarray,
        class_count: int,
        other_photo_mask: np.ndarray | None,
        resampling: Resampling,
    ) -> None:
        self._true_classes = true_classes
        self._relevance = true_classes[:, None] == np.arange(class_count)
        self._resampling = resampling
        self._row_families = np.unique(true_classes, return_inverse=True)[1][:, None].repeat(2, 1)
        self._list_identity = ListIdentity(FaceTable(probes.paths).get_families())
        self._masks: dict[MetricPath, np.ndarray] = {(): np.ones(len(probes), bool)}
        if other_photo_mask is not None:
            self._masks["without_same_photo",] = other_photo_mask
        if probes.folds is not None:
            for fold in np.unique(probes.folds):
                self._masks["by_fold", str(fold)] = probes.folds == fold

    def assess(self, system: EvaluatedSystem, predictions: np.ndarray) -> Assessment:
        """Compute all metrics of class indices of shape (P,), or of scores of shape (P, C)."""
        ranks = None
        if predictions.ndim == 1:
            hits_by_metric = {"accuracy": predictions == self._true_classes}
        else:
            ranks = 1 + (rank_gallery(predictions) == self._true_classes[:, None]).argmax(1)
            hits_by_metric = {"accuracy": ranks == 1, f"rank{_TOP_RANK}": ranks <= _TOP_RANK}

        def compute_metrics(weights: np.ndarray) -> MetricValues:
            return {
                (*path, metric): (hits & mask) @ weights / (mask @ weights)
                for path, mask in self._masks.items()
                for metric, hits in hits_by_metric.items()
            }

        estimates = bootstrap_metrics(compute_metrics, self._row_families, self._resampling)
        row_counts = {path: int(mask.sum()) for path, mask in self._masks.items()}
        metrics = nest_metrics(estimates, row_counts)
        reused_choices = find_reused_choices(system.disclosure, self._list_identity)
        notes = [f"Each probe is assigned to one of {self._relevance.shape[1]:,} families."]
        result: SystemResult = {
            **describe_system(system, estimates, self._row_families, reused_choices, notes),
            **metrics,
            **summarize_folds(metrics),
        }
        return Assessment(
            system=system,
            estimates=estimates,
            result=result,
            scores=None if ranks is None else predictions.ravel(),
            labels=self._relevance.ravel(),
            row_families=self._row_families,
            row_counts=row_counts,
            first_hit_ranks=ranks,
        )
