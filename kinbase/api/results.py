"""The results of the public functions, which `--json` prints. Each function explains its keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from kinbase.data.inspection import DirectorySummary, ListSummary
from kinbase.data.trials.lists import Task
from kinbase.tracks import SubmissionMetadata

if TYPE_CHECKING:
    from kinbase.models.metadata import TaskCalibration


class AlignResult(TypedDict):
    """The result of `kinbase.align`."""

    output: str
    images: int
    unchanged: int
    missed: int
    detected: int
    retried: int
    given: int
    resized: int
    dropped: int
    stale: list[str]
    pruned: int
    kept: list[str]
    faces: int
    passed_over: int
    damaged: list[str]


class ThresholdSummary(TypedDict):
    """The thresholds of one task, and their metrics on the list that they were fitted on."""

    threshold: float
    by_type: dict[str, float]
    rule: str
    rows: int
    fpr: float
    tpr: float
    auc: float
    accuracy: float


class ThresholdSummaries(TypedDict, total=False):
    """The summary of each calibrated task."""

    pairs: ThresholdSummary
    triplets: ThresholdSummary


class CalibrateResult(ThresholdSummaries):
    """The result of `kinbase.calibrate`."""

    output: str
    shortfalls: list[str]


class CheckResult(DirectorySummary):
    """The result of `kinbase.check`."""

    lists: list[ListSummary]
    problems: list[str]
    notes: list[str]


@dataclass(frozen=True)
class Crops:
    """The result of `kinbase.crop`."""

    paths: list[str]
    crops: np.ndarray
    missed: np.ndarray


class DemoResult(TypedDict):
    """The result of `kinbase.demo`."""

    output: str | None
    notice: str
    families: int
    before: dict[str, float]
    after: dict[str, float]


class ExportResult(TypedDict):
    """The result of `kinbase.export`."""

    files: list[str]
    input_scaling: str


class EpochResult(TypedDict):
    """One row of the `history` that `kinbase.finetune` returns."""

    epoch: int
    loss: float | None
    auc: float
    seconds: float


class FinetuneResult(CalibrateResult):
    """The result of `kinbase.finetune`."""

    best_epoch: int
    kept: dict[str, float]
    auc: float
    auc_before: float
    optimistic: list[str]
    history: list[EpochResult]


class ListedModel(TypedDict):
    """One item of the result of `kinbase.list_models`."""

    name: str
    role: str
    megabytes: int
    terms: str
    url: str
    downloadable: bool
    path: str | None


class PairsResult(TypedDict):
    """The result of `kinbase.pairs`."""

    files: dict[str, int]


class SubmitResult(SubmissionMetadata):
    """The result of `kinbase.submit`."""

    output: str


def summarize_thresholds(calibrations: Mapping[Task, "TaskCalibration"]) -> ThresholdSummaries:
    """Convert stored calibrations to their public form."""
    summaries = ThresholdSummaries()
    for task, calibration in calibrations.items():
        summaries[task] = ThresholdSummary(
            threshold=calibration.thresholds.overall,
            by_type=calibration.thresholds.by_type,
            rule=str(calibration.criterion),
            rows=calibration.row_count,
            fpr=calibration.fpr,
            tpr=calibration.tpr,
            auc=calibration.auc,
            accuracy=calibration.accuracy,
        )
    return summaries
