"""Compute the contents of the paper's Figure 1, Table I and Table II."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from kinbase.calibration.thresholds import ThresholdCriterion, ThresholdOptions, fit_thresholds
from kinbase.data.trials.lists import TrialList
from kinbase.evaluation.assessment import Assessment, EvaluatedSystem
from kinbase.evaluation.decisions import Decisions
from kinbase.evaluation.reporting.formatting import format_metric, sort_group_names
from kinbase.evaluation.reporting.marks import add_marks, list_footnotes
from kinbase.evaluation.reporting.tables import Table
from kinbase.evaluation.verification import VerificationEvaluator
from kinbase.experiments.reproduction.claims import Claim, evaluate_claim
from kinbase.experiments.reproduction.lists import PaperLists
from kinbase.matching.ranking import Aggregate
from kinbase.metrics.bootstrap import Resampling
from kinbase.pipelines.recognizer import Recognizer
from kinbase.tracks import TrackOptions
from kinbase.tracks.pairs import PairTrack

_MODEL_NAMES = ("pretrained", "+classification", "+normalization")
# Each row's name, model and threshold criterion.
_TABLE_I_ROWS = (
    ("pretrained", "pretrained", ThresholdCriterion("tpr", 0.75)),
    ("+classification", "+classification", ThresholdCriterion()),
    ("+normalization", "+normalization", ThresholdCriterion()),
    ("+different thresholds", "+normalization", ThresholdCriterion(per_type=True)),
)
# Each row's model and aggregation.
_TABLE_II_ROWS: tuple[tuple[str, Aggregate], ...] = (
    ("pretrained", "mean-embedding"),
    ("+normalization", "mean-embedding"),
    ("+normalization", "mean"),
    ("+normalization", "max"),
)
# The paper claims that the first model of each pair has the higher AUC.
_CLAIMED_ORDERINGS = (
    ("+classification", "pretrained"),
    ("+normalization", "+classification"),
    ("+normalization", "pretrained"),
)


@dataclass(frozen=True)
class PaperResults:
    """The assessments behind the figure and the tables, each by the name of its curve or row."""

    lists: PaperLists
    figure_1: dict[str, Assessment]
    table_i: dict[str, Assessment]
    table_ii: dict[str, Assessment]

    @classmethod
    def compute(
        cls, recognizers: Mapping[str, Recognizer], lists: PaperLists, resampling: Resampling
    ) -> Self:
        """Evaluate `recognizers`, which has `pretrained`, `+classification`, `+normalization`."""
        options = TrackOptions(ThresholdOptions(criterion=ThresholdCriterion()))
        evaluations = PairTrack(lists.sampled_pairs, options).evaluate(
            [recognizers[name] for name in _MODEL_NAMES], lists.val_root, resampling
        )
        figure_1 = {
            name: evaluation.assessment
            for name, evaluation in zip(_MODEL_NAMES, evaluations, strict=True)
        }
        table_i = {}
        for row_name, model_name, criterion in _TABLE_I_ROWS:
            fitting_pairs = lists.typed_pairs if criterion.per_type else lists.sampled_pairs
            if fitting_pairs:
                table_i[row_name] = _assess_verification(
                    row_name, recognizers[model_name], criterion, fitting_pairs, lists, resampling
                )
        table_ii = {
            f"{name}, {aggregate}": _assess_retrieval(
                recognizers[name], aggregate, lists, resampling
            )
            for name, aggregate in _TABLE_II_ROWS
        }
        return cls(lists, figure_1, table_i, table_ii)

    def evaluate_claims(self) -> list[Claim]:
        """Test each of the paper's claims on these results."""
        auc_sources = {"Figure 1's AUC": self.figure_1}
        if self.lists.test.pairs or self.lists.typed_pairs:  # otherwise both have the same pairs
            auc_sources["Table I's AUC"] = self.table_i
        claims = [
            evaluate_claim(
                f"{candidate} beats {baseline}",
                assessments[candidate].estimates,
                assessments[baseline].estimates,
                "auc",
                metric_label,
            )
            for candidate, baseline in _CLAIMED_ORDERINGS
            for metric_label, assessments in auc_sources.items()
        ]
        by_mean = self.table_ii["+normalization, mean"].estimates
        by_max = self.table_ii["+normalization, max"].estimates
        map_claim = evaluate_claim(
            "mean has a better mAP than max", by_mean, by_max, "map", "Table II's mAP"
        )
        rank_claim = evaluate_claim(
            "max has a better rank@k than mean", by_max, by_mean, "rank5", "Table II's rank@5"
        )
        return [*claims, map_claim, rank_claim]

    def build_tables(self) -> list[Table]:
        """Return Figure 1's AUCs, Table I and Table II as text."""
        return [self._tabulate_figure_1(), self._tabulate_table_i(), self._tabulate_table_ii()]

    def list_notes(self) -> list[str]:
        """Return the footnotes that explain the marks in each table."""
        tables = {"Figure 1": self.figure_1, "Table I": self.table_i, "Table II": self.table_ii}
        return [
            f"{title}: {footnote}"
            for title, assessments in tables.items()
            for footnote in list_footnotes(
                [{**assessment.result, "name": name} for name, assessment in assessments.items()]
            )
        ]

    def _tabulate_figure_1(self) -> Table:
        rows = [
            [
                add_marks(name, assessment.result),
                format_metric(assessment.result, ("auc",)),
                format_metric(assessment.result, ("without_same_photo", "auc")),
            ]
            for name, assessment in self.figure_1.items()
        ]
        header = ["Model", "AUC", "AUC without same-photo pairs"]
        return Table("Figure 1: the sampled validation pairs", header, rows)

    def _tabulate_table_i(self) -> Table:
        relation_types = sort_group_names(self.table_i["pretrained"].result.get("by_type", {}))
        rows = []
        for name, assessment in self.table_i.items():
            result = assessment.result
            label = f"{name} (fitted on these pairs)" if result["threshold_fitted_here"] else name
            row = [add_marks(label, result)]
            row += [f"{result['by_type'][relation]['accuracy']:.2f}" for relation in relation_types]
            row.append(format_metric(result, ("accuracy",)))
            row.append(format_metric(result, ("auc",), compact=True))
            rows.append(row)
        split = "test" if self.lists.test.pairs else "validation"
        header = ["Method", *relation_types, "All", "AUC"]
        return Table(f"Table I: track 1 accuracy on {split}", header, rows)

    def _tabulate_table_ii(self) -> Table:
        rows = [
            [
                add_marks(name, assessment.result),
                format_metric(assessment.result, ("map",)),
                format_metric(assessment.result, ("rank5",)),
            ]
            for name, assessment in self.table_ii.items()
        ]
        split = "test" if self.lists.test.search_track else "validation"
        header = ["Method", "mAP (organisers')", "Rank@5"]
        return Table(f"Table II: track 3 on {split}", header, rows)


def _assess_verification(
    row_name: str,
    recognizer: Recognizer,
    criterion: ThresholdCriterion,
    fitting_pairs: TrialList,
    lists: PaperLists,
    resampling: Resampling,
) -> Assessment:
    """Fit thresholds on validation pairs, and apply them to the test pairs if there are any."""
    fitting_scores, _ = PairTrack(fitting_pairs).score(recognizer, lists.val_root)
    thresholds = fit_thresholds(
        fitting_scores, fitting_pairs.require_labels(), fitting_pairs.types, criterion
    )
    if lists.test.root and lists.test.pairs:
        root = lists.test.root
        pairs = lists.test.pairs
    else:
        root = lists.val_root
        pairs = lists.typed_pairs or lists.sampled_pairs
    scores, _ = PairTrack(pairs).score(recognizer, root)
    decisions = Decisions.from_thresholds(
        thresholds,
        scores,
        pairs,
        f"fitted on validation at {criterion}",
        is_fitted_on_same_rows=pairs is fitting_pairs,
        is_fitted_on_same_families=not lists.test.pairs,
    )
    evaluator = VerificationEvaluator(pairs, None, resampling)
    system = EvaluatedSystem(row_name, disclosure=recognizer.model.disclosure)
    return evaluator.assess(system, scores, decisions)


def _assess_retrieval(
    recognizer: Recognizer, aggregate: Aggregate, lists: PaperLists, resampling: Resampling
) -> Assessment:
    """Evaluate on the test probes if there are any, and otherwise on the validation probes."""
    if lists.test.root and lists.test.search_track:
        root = lists.test.root
        track = lists.test.search_track
    else:
        root = lists.val_root
        track = lists.search_track
    track = replace(track, options=TrackOptions(aggregate=aggregate))
    [evaluation] = track.evaluate([recognizer], root, resampling)
    return evaluation.assessment
