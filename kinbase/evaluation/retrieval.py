"""The metrics of the retrieval track: mAP and rank@k."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from kinbase.data.face_table import FaceTable
from kinbase.data.trials.lists import RetrievalList
from kinbase.data.trials.subsets import compute_retrieval_subsets
from kinbase.errors import InsufficientDataError
from kinbase.evaluation.assessment import Assessment, EvaluatedSystem, describe_system, nest_metrics
from kinbase.evaluation.optimism import ListIdentity, find_reused_choices
from kinbase.evaluation.results import SystemResult
from kinbase.matching.ranking import rank_gallery
from kinbase.metrics.average_precision import compute_average_precisions
from kinbase.metrics.bootstrap import MetricPath, MetricValues, Resampling, bootstrap_metrics

_REPORTED_RANKS = (1, 5, 10, 20, 50)


class RetrievalEvaluator:
    """Assesses any number of systems on one probe list and gallery, with the same resamples.

    Args:
        probes: The P probes, with their families.
        gallery: The G gallery items, with their families.
        root: The directory of faces, to identify spouses and shared photos; None if there is none.
        resampling: The settings of the bootstrap.

    Attributes:
        relevance: Whether a probe and a gallery item are of one family. Shape (P, G).
    """

    def __init__(
        self,
        probes: RetrievalList,
        gallery: RetrievalList,
        root: Path | None,
        resampling: Resampling,
    ) -> None:
        self._resampling = resampling
        probe_families = probes.require_families()
        self.relevance = probe_families[:, None] == gallery.require_families()
        if not self.relevance.any():
            raise InsufficientDataError(f"No family in {probes.source} occurs in {gallery.source}.")
        # The bootstrap takes two families for each row, and a probe belongs to only one.
        family_indices = np.unique(probe_families, return_inverse=True)[1]
        self._row_families = family_indices[:, None].repeat(2, axis=1)
        self._subsets = compute_retrieval_subsets(probes, gallery, self.relevance, root)
        # A `fid` column may name the families differently from the paths, as a selection does.
        path_families = FaceTable([*probes.paths, *gallery.paths]).get_families()
        self._list_identity = ListIdentity(path_families | set(probe_families.tolist()))

    def assess(self, system: EvaluatedSystem, scores: np.ndarray) -> Assessment:
        """Compute all metrics of `scores` of shape (P, G), with confidence intervals."""
        calculator = _MetricCalculator(scores, self.relevance, self._subsets)
        estimates = bootstrap_metrics(
            calculator.compute_metrics, self._row_families, self._resampling
        )
        notes = []
        if unmatched_count := int((~self.relevance.any(1)).sum()):
            notes.append(f"{unmatched_count} probes have no relative in the gallery and score 0.")
        row_counts: dict[MetricPath, int] = {(): len(scores)}
        reused_choices = find_reused_choices(system.disclosure, self._list_identity)
        result: SystemResult = {
            **describe_system(system, estimates, self._row_families, reused_choices, notes),
            **nest_metrics(estimates, row_counts),
            "gallery": scores.shape[1],
        }
        return Assessment(
            system=system,
            estimates=estimates,
            result=result,
            scores=scores.ravel(),
            labels=self.relevance.ravel(),
            row_families=self._row_families,
            row_counts=row_counts,
            first_hit_ranks=calculator.first_hit_ranks,
        )


class _MetricCalculator:
    """Computes every metric for any probe weights, on the whole gallery and on each subset of it.

    Args:
        scores: Each probe's score for each gallery item. Shape (P, G).
        relevance: Whether a probe and a gallery item are of one family. Shape (P, G).
        subsets: For each subset, a mask of the items that stay in each probe's ranking.
    """

    def __init__(
        self, scores: np.ndarray, relevance: np.ndarray, subsets: dict[str, np.ndarray]
    ) -> None:
        hits_by_subset: dict[MetricPath, list[np.ndarray]] = defaultdict(list)
        # One probe at a time, so that the rankings of a large gallery are never all in memory.
        for probe_index, probe_scores in enumerate(scores):
            [ranking] = rank_gallery(probe_scores[None])
            hits = relevance[probe_index, ranking]
            hits_by_subset[()].append(hits)
            for name, mask in subsets.items():
                hits_by_subset[name,].append(hits[mask[probe_index, ranking]])
        self.first_hit_ranks = _find_first_hit_ranks(hits_by_subset[()])
        self._probe_metrics: dict[MetricPath, np.ndarray] = {}
        for subset_path, subset_hits in hits_by_subset.items():
            self._probe_metrics |= _compute_probe_metrics(subset_path, subset_hits)

    def compute_metrics(self, weights: np.ndarray) -> MetricValues:
        return {
            path: values @ weights / weights.sum() for path, values in self._probe_metrics.items()
        }


def _find_first_hit_ranks(hits_by_probe: list[np.ndarray]) -> np.ndarray:
    """Return the 1-based rank of each probe's first hit, or infinity if it has none."""
    return np.array([hits.argmax() + 1 if hits.any() else np.inf for hits in hits_by_probe])


def _compute_probe_metrics(
    subset_path: MetricPath, hits_by_probe: list[np.ndarray]
) -> dict[MetricPath, np.ndarray]:
    """Return each metric's value for every probe, under `subset_path`."""
    average_precisions = np.array([compute_average_precisions(hits) for hits in hits_by_probe])
    rfiw_aps, standard_aps = average_precisions.T
    first_hit_ranks = _find_first_hit_ranks(hits_by_probe)
    values_by_metric = {
        "map": rfiw_aps,
        "map_usual": standard_aps,
        **{f"rank{rank}": first_hit_ranks <= rank for rank in _REPORTED_RANKS},
    }
    return {(*subset_path, metric): values for metric, values in values_by_metric.items()}
