"""The types of a track's result dictionaries. docs/evaluation.md defines each metric."""

from typing import Any, TypedDict


class Metrics(TypedDict, total=False):
    """The metrics of a set of rows or probes. A metric that is undefined on them is absent."""

    rows: int
    intervals: dict[str, list[float]]  # each metric's 95% confidence interval
    sd: dict[str, float]  # for a mean over seeds, each metric's sample standard deviation
    # Tracks 1 and 2
    accuracy: float
    tpr: float
    fpr: float
    auc: float | None
    best_accuracy: float
    tpr_at_fpr: dict[str, Any]  # a TPR for each FPR, and `intervals`
    by_type: dict[str, "Metrics"]
    by_fold: dict[str, "Metrics"]
    by_column: dict[str, "Metrics"]
    by: list[str]  # the breakdowns in `by_column`
    by_mask: dict[str, "Metrics"]
    auc_change: float  # with a region masked, minus the AUC without
    # Against hard negatives. `verify` holds the metrics of that command's verdicts.
    similar_strangers: "Metrics"
    by_group: dict[str, "Metrics"]
    verify: "Metrics"
    cllr: float
    # Track 3
    map: float
    map_usual: float
    rank1: float
    rank5: float
    rank10: float
    rank20: float
    rank50: float
    # The same metrics on subsets of the rows
    without_same_photo: "Metrics"
    without_spouses: "Metrics"


class RunStatistics(TypedDict, total=False):
    """What running a model reveals, and a predictions file does not."""

    missed_faces: int
    rows_without_face: int
    skipped_members: int
    transductive: bool


class SystemResult(Metrics, RunStatistics, total=False):
    """The result of one model or one predictions file."""

    model: str
    name: str  # its label in tables and plots
    families: int
    notes: list[str]
    optimistic: list[str]  # what was selected on these rows, or on others of their families
    shortfalls: list[str]  # what training did not deliver
    label_column: str  # the list's column of ground truth, as its header spells it
    prediction_column: str  # the column of a predictions file that was graded
    gallery: int
    fold_accuracy: dict[str, float | None]  # `mean`, and `std` if there are several folds
    threshold: float | None
    thresholds_by_type: dict[str, float]
    threshold_source: str
    threshold_fitted_here: bool


class PairedDifference(Metrics):
    """The metrics of `model` minus those of `against`, on the same resamples."""

    model: str
    against: str


class MethodResult(Metrics, total=False):
    """The mean result of the systems that share a label."""

    name: str
    seeds: int
    transductive: bool
    optimistic: list[str]  # for any seed
    shortfalls: list[str]  # of any seed
    difference: Metrics  # from the baseline


class TrackResult(SystemResult, total=False):
    """One system's result; or for several, `models` and their `differences` from `baseline`."""

    track: str
    baseline: str
    models: list[SystemResult]
    differences: list[PairedDifference]
    methods: list[MethodResult]
