"""Select decision thresholds on labelled scores, and classify scores with them."""

from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, Self

import numpy as np

from kinbase.data.relation_types import normalize_relation_type
from kinbase.errors import ArgumentError, InsufficientDataError, TableError, format_option
from kinbase.matching.vectors import NO_FACE_SCORE
from kinbase.metrics.roc import RocCurve

# A type needs this many rows of each class for its own threshold. With fewer, a rate near 0.2 has
# a standard error above 0.04.
MIN_ROWS_PER_CLASS = 100
# A whole list needs this many rows of each class, and this many expected errors at the target rate.
_MIN_LIST_ROWS_PER_CLASS = 20
_MIN_EXPECTED_ERRORS = 2


class OperatingCharacteristic(Protocol):
    """The error rates of a test as a function of its threshold, whether measured or modelled."""

    def find_threshold_at_fpr(self, fpr: float) -> float: ...

    def find_threshold_at_tpr(self, tpr: float) -> float: ...

    def find_most_accurate_threshold(self) -> float: ...


@dataclass(frozen=True)
class ThresholdCriterion:
    """How a threshold is selected. The field names are keys in model.json.

    Attributes:
        goal: A target false positive rate, a target true positive rate, or the best accuracy.
        rate: The target rate. The goal "accuracy" ignores it.
        per_type: Whether each relation type with enough rows gets its own threshold.
    """

    goal: Literal["fpr", "tpr", "accuracy"] = "fpr"
    rate: float = 0.2
    per_type: bool = False

    def __str__(self) -> str:
        goal = "best accuracy" if self.goal == "accuracy" else f"{self.goal.upper()} {self.rate:g}"
        return f"{goal}, per type" if self.per_type else goal

    def select_threshold(self, characteristic: OperatingCharacteristic) -> float:
        """Return the threshold at which `characteristic` meets the goal."""
        match self.goal:
            case "fpr":
                return characteristic.find_threshold_at_fpr(self.rate)
            case "tpr":
                return characteristic.find_threshold_at_tpr(self.rate)
            case "accuracy":
                return characteristic.find_most_accurate_threshold()


@dataclass(frozen=True)
class ThresholdOptions:
    """What the user specified: a threshold, a criterion to fit one by, or neither."""

    threshold: float | None = None
    criterion: ThresholdCriterion | None = None
    per_type: bool = False

    @classmethod
    def from_arguments(
        cls,
        *,
        threshold: float | None = None,
        fpr: float | None,
        tpr: float | None,
        best_accuracy: bool,
        per_type: bool,
    ) -> Self:
        """Validate the public functions' arguments of the same names.

        Raises:
            ArgumentError: Two arguments conflict, or a value is out of range.
        """
        criteria = {}
        if fpr is not None:
            criteria["fpr"] = ThresholdCriterion("fpr", fpr)
        if tpr is not None:
            criteria["tpr"] = ThresholdCriterion("tpr", tpr)
        if best_accuracy:
            criteria["best_accuracy"] = ThresholdCriterion("accuracy")

        exclusive_names = list(criteria) if threshold is None else ["threshold", *criteria]
        if threshold is not None and per_type:
            exclusive_names.append("per_type")
        if len(exclusive_names) > 1:
            options = " and ".join(map(format_option, exclusive_names))
            raise ArgumentError(f"{options} conflict: select the threshold in one way.")
        for name, criterion in criteria.items():
            if not 0 < criterion.rate < 1:
                raise ArgumentError(
                    f"{format_option(name)} must be between 0 and 1; got {criterion.rate}."
                )
        if threshold is not None and not np.isfinite(threshold):
            raise ArgumentError(f"{format_option('threshold')} must be finite; got {threshold}.")
        return cls(threshold, next(iter(criteria.values()), None), per_type)

    def resolve_criterion(self, default: ThresholdCriterion) -> ThresholdCriterion:
        """Return the specified criterion or else `default`, with the specified `per_type`."""
        return replace(self.criterion or default, per_type=self.per_type)


@dataclass(frozen=True)
class Thresholds:
    """The lowest scores that are classified as kin. The field names are keys in model.json.

    Attributes:
        overall: The threshold of each row whose relation type is not in `by_type`.
        by_type: Thresholds by relation type.
    """

    overall: float
    by_type: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_value(cls, threshold: float, scores: np.ndarray | tuple[()] = ()) -> Self:
        """Validate a threshold that the user specified.

        Args:
            threshold: A score from -1 to 1, which is the range of kinbase's scorers.
            scores: Scores from another program, whose extremes extend that range.
        """
        min_score = np.min(scores, initial=-1)
        max_score = np.max(scores, initial=1)
        if not min_score <= threshold <= max_score:
            raise ArgumentError(
                f"{format_option('threshold')} must be a score from {min_score:g} to "
                f"{max_score:g}; got {threshold}."
            )
        return cls(threshold)

    def classify(self, scores: np.ndarray, types: np.ndarray | None = None) -> np.ndarray:
        """Return a mask of the rows that are classified as kin, given their relation types."""
        return scores >= self.get_row_thresholds(len(scores), types)

    def get_row_thresholds(self, row_count: int, types: np.ndarray | None) -> np.ndarray:
        """Return the threshold of each row. `types` is None if the relation types are unknown."""
        thresholds = np.full(row_count, self.overall)
        if types is not None:
            for relation, threshold in self.by_type.items():
                thresholds[types == normalize_relation_type(relation)] = threshold
        # A row without a face is never kin.
        thresholds[thresholds == NO_FACE_SCORE] = np.nextafter(NO_FACE_SCORE, 0)
        return thresholds


def check_class_counts(labels: np.ndarray, criterion: ThresholdCriterion, list_name: str) -> None:
    """Raise InsufficientDataError if a class has too few rows to measure the target rate."""
    target_rates = {
        "non-kin": criterion.rate if criterion.goal == "fpr" else 0.5,
        "kin": criterion.rate if criterion.goal == "tpr" else 0.5,
    }
    for (class_name, rate), count in zip(target_rates.items(), np.bincount(labels), strict=True):
        min_count = max(_MIN_LIST_ROWS_PER_CLASS, round(_MIN_EXPECTED_ERRORS / min(rate, 1 - rate)))
        if count < min_count:
            raise InsufficientDataError(
                f"{list_name} has {count:,} {class_name} rows, too few to fit a threshold at "
                f"{criterion}: provide {min_count:,} or more."
            )


def fit_thresholds(
    scores: np.ndarray, labels: np.ndarray, types: np.ndarray | None, criterion: ThresholdCriterion
) -> Thresholds:
    """Fit the overall threshold, and those per type if `criterion` asks for them.

    Args:
        scores: Array of shape (N,).
        labels: 1 for kin and 0 for non-kin.
        types: Each row's relation type, or None if the list has no types.
        criterion: How each threshold is selected.

    Raises:
        TableError: `criterion` is per type, and `types` is None.
    """
    by_type = {}
    if criterion.per_type:
        if types is None:
            raise TableError("Thresholds per type need a list with a `ptype` column.")
        for relation in sorted(set(types.tolist()) - {""}):
            has_type = types == relation
            if np.bincount(labels[has_type], minlength=2).min() >= MIN_ROWS_PER_CLASS:
                curve = RocCurve(scores[has_type], labels[has_type])
                by_type[relation] = criterion.select_threshold(curve)
    return Thresholds(criterion.select_threshold(RocCurve(scores, labels)), by_type)
