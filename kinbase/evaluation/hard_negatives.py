"""Metrics against hard negatives: non-kin who look similar, or who are in one group of families.

A challenge samples its negatives from everyone, so it also rewards telling groups apart.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from kinbase.calibration.hard_negatives import HardNegativeSampler
from kinbase.calibration.likelihood_ratios import (
    MIN_FAMILIES,
    LikelihoodRatioCalibrator,
    compute_cllr_costs,
)
from kinbase.data.trials.lists import TrialList
from kinbase.errors import TableError, format_option, format_truncated_list
from kinbase.evaluation.decisions import Decisions
from kinbase.matching.cohort import Cohort
from kinbase.matching.labeled_embeddings import LabeledEmbeddings
from kinbase.matching.scorers import Scorer
from kinbase.matching.scorers.cohort_centered import CohortCenteredScorer
from kinbase.matching.vectors import group_indices_by_label
from kinbase.metrics.bootstrap import (
    BootstrapEstimates,
    MetricPath,
    MetricValues,
    Resampling,
    bootstrap_metrics,
    cluster_rows,
)
from kinbase.metrics.reweighting import BinnedSums, RankedRows, WeightedRoc
from kinbase.metrics.sample_sizes import compute_verification_sample_sizes

_MAX_KIN_ROWS = 20_000
_NEGATIVES_PER_KIN_ROW = 2
# A group with fewer listed negatives than the minimum is filled to the target with sampled ones.
_MIN_GROUP_NEGATIVES = 1000
_TARGET_GROUP_NEGATIVES = 4000


@dataclass(frozen=True)
class ScoringContext:
    """The parts of a model that are needed to score trials which are not in the list.

    Attributes:
        embeddings: One row for each of the list's paths, in their order.
        scorer: The model's scorer.
        calibrator: The calibrator behind `verify`'s verdicts; None to omit their metrics.
    """

    embeddings: np.ndarray
    scorer: Scorer
    calibrator: LikelihoodRatioCalibrator | None


@dataclass(frozen=True)
class HardNegativeResults:
    """The estimates of each condition, their row counts, and notes on what was omitted."""

    estimates: list[BootstrapEstimates]
    row_counts: dict[MetricPath, int]
    notes: list[str]


@dataclass(frozen=True)
class _Condition:
    """A test condition: rows of the list, plus negatives that are derived from its kin rows.

    Attributes:
        list_rows: The indices of the rows that are used as they are.
        template_rows: For each sampled negative, the index of the kin row that it copies.
        negative_faces: For each sampled negative, the face that replaces that row's last face.
    """

    list_rows: np.ndarray
    template_rows: np.ndarray
    negative_faces: np.ndarray


class HardNegativeEvaluator:
    """Builds the hard-negative conditions of one labelled list, and evaluates systems on them.

    Args:
        trial_list: Labelled pairs or triplets.
        group_by_family: The group of each family; None for no conditions within groups.
        resampling: The settings of the bootstrap. Its seed also seeds the sampling of negatives.

    Attributes:
        row_families: The family indices of each row's first and last face. Shape (N, 2).
    """

    def __init__(
        self,
        trial_list: TrialList,
        group_by_family: Mapping[str, str] | None,
        resampling: Resampling,
    ) -> None:
        self._trial_list = trial_list
        self._labels = trial_list.require_labels()
        self._resampling = resampling
        self._row_faces = trial_list.path_indices
        self._face_families, self._face_members = trial_list.faces.compute_identity_labels(
            self._row_faces, self._labels
        )
        self.row_families = self._face_families[self._row_faces[:, [0, -1]]]
        self._notes: list[str] = []
        self._rows_by_group = (
            {} if group_by_family is None else self._find_rows_by_group(group_by_family)
        )

    def evaluate(
        self, scores: np.ndarray | None, decisions: Decisions, context: ScoringContext | None
    ) -> HardNegativeResults:
        """Evaluate one system. Without a `context`, only the list's negatives are available."""
        rng = np.random.default_rng(self._resampling.seed)
        conditions: dict[MetricPath, _Condition] = {
            ("by_group", name): self._build_group_condition(rows, context is not None, rng)
            for name, rows in self._rows_by_group.items()
        }
        if context and (similar_condition := self._build_similar_condition(context, rng)):
            conditions = {("similar_strangers",): similar_condition, **conditions}

        estimates = []
        row_counts = {}
        notes = list(self._notes)
        for path, condition in conditions.items():
            if not len(condition.negative_faces) and self._labels[condition.list_rows].all():
                notes.append(f"The list has no strangers within {path[-1]}; `evaluate` draws some.")
                continue
            estimates.append(self._estimate_metrics(path, condition, scores, decisions, context))
            row_counts[path] = len(condition.list_rows) + len(condition.negative_faces)
        return HardNegativeResults(estimates, row_counts, notes)

    def _find_rows_by_group(self, group_by_family: Mapping[str, str]) -> dict[str, np.ndarray]:
        """Return the rows that lie wholly within each usable group, and add notes on the rest."""
        faces = self._trial_list.faces
        families = faces.get_families()
        if families.isdisjoint(group_by_family):
            raise TableError(
                f"{format_option('groups')} names no family of {self._trial_list.source}: "
                "check its `fid` column."
            )
        if ungrouped := sorted(families - group_by_family.keys()):
            self._notes.append(
                f"Families in no group ({len(ungrouped):,}): {format_truncated_list(ungrouped)}."
            )
        face_groups = [group_by_family.get(face.family or "", "") for face in faces.values()]
        row_groups = np.array(face_groups)[self._row_faces]
        rows_by_group = {}
        for name in sorted(set(row_groups.ravel().tolist()) - {""}):
            rows = np.flatnonzero((row_groups == name).all(1))
            family_count = len(np.unique(self.row_families[self._select_kin_rows(rows), 1]))
            if family_count < 2:
                self._notes.append(f"The group {name} is left out: it needs kin of two families.")
                continue
            if family_count < MIN_FAMILIES:
                self._notes.append(
                    f"The group {name} has only {family_count} families: expect noise."
                )
            rows_by_group[name] = rows
        return rows_by_group

    def _select_kin_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows[self._labels[rows] == 1]

    def _build_group_condition(
        self, rows: np.ndarray, can_score_samples: bool, rng: np.random.Generator
    ) -> _Condition:
        """Use a group's `rows`. If few are negatives, sample more from within the group."""
        kin_rows = self._select_kin_rows(rows)
        negative_count = len(rows) - len(kin_rows)
        sample_count = 0
        if can_score_samples and negative_count < _MIN_GROUP_NEGATIVES:
            sample_count = _TARGET_GROUP_NEGATIVES - negative_count
        template_rows = rng.choice(kin_rows, sample_count)
        anchor_families = self.row_families[template_rows, 0]
        candidate_faces = np.unique(self._row_faces[kin_rows, -1])
        negative_faces = rng.choice(candidate_faces, sample_count)
        # Rejection sampling: a negative must not be of its anchor's family.
        while (is_rejected := self._face_families[negative_faces] == anchor_families).any():
            negative_faces[is_rejected] = rng.choice(candidate_faces, is_rejected.sum())
        return _Condition(rows, template_rows, negative_faces)

    def _build_similar_condition(
        self, context: ScoringContext, rng: np.random.Generator
    ) -> _Condition | None:
        """Pair kin rows with similar-looking negatives. Return None for too few families."""
        kin_rows = np.sort(rng.permutation(np.flatnonzero(self._labels))[:_MAX_KIN_ROWS])
        kin_pairs = self._face_members[self._row_faces[kin_rows][:, [0, -1]]]
        faces = LabeledEmbeddings(context.embeddings, self._face_families, self._face_members)

        def has_enough_families(members: np.ndarray) -> bool:
            return len(np.unique(faces.member_families[members])) >= MIN_FAMILIES

        if not has_enough_families(kin_pairs[:, 1]):
            return None
        cohort_scorer: CohortCenteredScorer
        if context.calibrator:
            cohort_scorer = context.calibrator.scorer
        else:
            cohort_scorer = CohortCenteredScorer(Cohort.from_embeddings(faces).compute_centroids())
        sampler = HardNegativeSampler(faces, cohort_scorer, kin_pairs)
        negative_members = np.empty((len(kin_rows), _NEGATIVES_PER_KIN_ROW), int)
        for indices in group_indices_by_label(self._encode_relation_types(kin_rows)):
            # Prefer negatives who have the same role, such as sons for father-son pairs.
            candidates = kin_pairs[indices, 1]
            if not has_enough_families(candidates):
                candidates = kin_pairs[:, 1]
            anchors = kin_pairs[indices, 0].repeat(_NEGATIVES_PER_KIN_ROW)
            sampled_members = sampler.sample(anchors, candidates, rng)
            negative_members[indices] = sampled_members.reshape(len(indices), -1)
        negative_faces = faces.sample_faces(negative_members.ravel(), 1, rng)[:, 0]
        return _Condition(kin_rows, kin_rows.repeat(_NEGATIVES_PER_KIN_ROW), negative_faces)

    def _encode_relation_types(self, rows: np.ndarray) -> np.ndarray:
        """Return an integer label for the relation type of each of `rows`."""
        types = self._trial_list.types
        if types is None:
            return np.zeros(len(rows), int)
        return np.unique(types[rows], return_inverse=True)[1]

    def _estimate_metrics(
        self,
        path: MetricPath,
        condition: _Condition,
        list_scores: np.ndarray | None,
        decisions: Decisions,
        context: ScoringContext | None,
    ) -> BootstrapEstimates:
        list_rows = condition.list_rows
        template_rows = condition.template_rows
        negatives = np.column_stack([self._row_faces[template_rows, :-1], condition.negative_faces])
        row_faces = np.concatenate([self._row_faces[list_rows], negatives])
        labels = np.r_[self._labels[list_rows], np.zeros(len(negatives), int)]
        is_kin = decisions.is_kin[list_rows]
        scores = None if list_scores is None else list_scores[list_rows]
        if context and scores is not None and len(negatives):
            types = self._trial_list.types
            negative_types = None if types is None else types[template_rows]
            negative_scores = context.scorer.rows(context.embeddings, negatives, negative_types)
            scores = np.r_[scores, negative_scores]
            is_kin = np.r_[is_kin, negative_scores >= decisions.row_thresholds[template_rows]]

        row_families = self._face_families[row_faces[:, [0, -1]]]
        cluster_families, row_clusters = cluster_rows(row_families)
        create_calculator = partial(_RateCalculator, labels, row_clusters)
        calculators = [create_calculator(path, is_kin, scores)]
        if context and context.calibrator and row_faces.shape[1] == 2:
            verify_scores = context.calibrator.scorer.rows(context.embeddings, row_faces)
            test = context.calibrator.build_closest_test()
            costs = compute_cllr_costs(test.compute_likelihood_ratios(verify_scores), labels)
            verdicts = verify_scores >= test.threshold
            calculators.append(create_calculator((*path, "verify"), verdicts, verify_scores, costs))

        def compute_metrics(weights: np.ndarray) -> MetricValues:
            metrics: MetricValues = {}
            for calculator in calculators:
                metrics |= calculator.compute_metrics(weights)
            return metrics

        def compute_sample_sizes() -> MetricValues:
            sizes = compute_verification_sample_sizes(
                row_families, labels, np.zeros(len(labels), int), group_count=1
            )
            return {
                (*section_path, metric): size
                for section_path in (path, (*path, "verify"))
                for metric, [size] in sizes.items()
            }

        family_count = int(self._face_families.max()) + 1
        return bootstrap_metrics(
            compute_metrics, cluster_families, self._resampling, family_count, compute_sample_sizes
        )


class _RateCalculator:
    """Computes TPR and FPR under `path`; also AUC if there are scores, and Cllr if costs."""

    def __init__(
        self,
        labels: np.ndarray,
        row_clusters: np.ndarray,
        path: MetricPath,
        is_kin: np.ndarray,
        scores: np.ndarray | None,
        cllr_costs: np.ndarray | None = None,
    ) -> None:
        self._path = path
        self._decisions = BinnedSums(row_clusters, 2 * labels + is_kin, 4)
        self._ranked_rows = None if scores is None else RankedRows(scores, labels, row_clusters)
        self._cllr_costs = None
        if cllr_costs is not None:
            self._cllr_costs = BinnedSums(row_clusters, labels, 2, cllr_costs)

    def compute_metrics(self, cluster_weights: np.ndarray) -> MetricValues:
        confusion_matrix = self._decisions.compute_sums(cluster_weights).reshape(2, 2)
        class_weights = confusion_matrix.sum(1)
        fpr, tpr = confusion_matrix[:, 1] / class_weights
        metrics = {"tpr": tpr, "fpr": fpr}
        if self._ranked_rows is not None:
            [metrics["auc"]] = WeightedRoc(self._ranked_rows, cluster_weights).compute_aucs()
        if self._cllr_costs is not None:
            class_costs = self._cllr_costs.compute_sums(cluster_weights) / class_weights
            metrics["cllr"] = class_costs.mean()
        return {(*self._path, name): value for name, value in metrics.items()}
