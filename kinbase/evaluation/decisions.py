"""Turn scores into kin or non-kin decisions, and record where the thresholds came from."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kinbase.calibration.thresholds import (
    ThresholdCriterion,
    ThresholdOptions,
    Thresholds,
    fit_thresholds,
)
from kinbase.data.trials.lists import TrialList
from kinbase.errors import InsufficientDataError
from kinbase.evaluation.optimism import Overlap


@dataclass(frozen=True)
class Decisions:
    """A decision for each row of a trial list.

    Attributes:
        is_kin: Whether each row is classified as kin.
        row_thresholds: The lowest score at which each row would be.
        threshold_source: The origin of the thresholds, as text for the user.
        thresholds: The thresholds, if one set of them applies to all rows.
        is_fitted_on_same_rows: Whether they were fitted on the rows that they classify.
        is_fitted_on_same_families: Whether they were fitted on rows of those rows' families.
    """

    is_kin: np.ndarray
    row_thresholds: np.ndarray
    threshold_source: str
    thresholds: Thresholds | None = None
    is_fitted_on_same_rows: bool = False
    is_fitted_on_same_families: bool = False

    @property
    def fitting_overlap(self) -> Overlap | None:
        """What the classified rows share with those that the thresholds were fitted on."""
        if self.is_fitted_on_same_rows:
            return "rows"
        return "families" if self.is_fitted_on_same_families else None

    @classmethod
    def from_thresholds(
        cls,
        thresholds: Thresholds,
        scores: np.ndarray,
        trial_list: TrialList,
        threshold_source: str,
        is_fitted_on_same_rows: bool = False,
        is_fitted_on_same_families: bool = False,
    ) -> Self:
        """Apply `thresholds` to the `scores` of `trial_list`."""
        row_thresholds = thresholds.get_row_thresholds(len(scores), trial_list.types)
        is_kin = scores >= row_thresholds
        return cls(
            is_kin,
            row_thresholds,
            threshold_source,
            thresholds,
            is_fitted_on_same_rows,
            is_fitted_on_same_families,
        )


def classify_trials(
    scores: np.ndarray, trial_list: TrialList, options: ThresholdOptions
) -> Decisions:
    """Classify by an explicit threshold, else by cross-validation, else by fitting on all rows."""
    if options.threshold is not None:
        thresholds = Thresholds.from_value(options.threshold, scores)
        return Decisions.from_thresholds(thresholds, scores, trial_list, "given")
    if trial_list.folds is not None:
        criterion = options.resolve_criterion(ThresholdCriterion("accuracy"))
        return _classify_by_fold(scores, trial_list, trial_list.folds, criterion)
    criterion = options.resolve_criterion(ThresholdCriterion())
    thresholds = fit_thresholds(scores, trial_list.require_labels(), trial_list.types, criterion)
    return Decisions.from_thresholds(
        thresholds, scores, trial_list, f"fitted here at {criterion}", is_fitted_on_same_rows=True
    )


def _classify_by_fold(
    scores: np.ndarray, trial_list: TrialList, folds: np.ndarray, criterion: ThresholdCriterion
) -> Decisions:
    """Classify each fold with thresholds that are fitted on all the other folds."""
    row_thresholds = np.zeros(len(trial_list))
    for fold in np.unique(folds):
        test_rows = np.flatnonzero(folds == fold)
        fitting_rows = np.flatnonzero(folds != fold)
        if not len(fitting_rows):
            raise InsufficientDataError(
                f"{trial_list.source} has only one fold: remove its `fold` column."
            )
        fitting_trials = trial_list.take(fitting_rows)
        thresholds = fit_thresholds(
            scores[fitting_rows], fitting_trials.require_labels(), fitting_trials.types, criterion
        )
        test_types = trial_list.take(test_rows).types
        row_thresholds[test_rows] = thresholds.get_row_thresholds(len(test_rows), test_types)
    threshold_source = f"fitted on the other folds at {criterion}"
    return Decisions(scores >= row_thresholds, row_thresholds, threshold_source)
