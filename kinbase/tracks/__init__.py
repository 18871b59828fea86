"""A track reads its lists, scores them, writes its submission and assesses it.

The commands `submit`, `evaluate`, `score` and `pairs` use a track only through `Track`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, TypedDict

from kinbase.alignment.settings import Options
from kinbase.calibration.thresholds import ThresholdOptions
from kinbase.constants import FACE_REGIONS
from kinbase.data.table_sources import ListLike, ScoreSource, TableSource, to_table_source
from kinbase.data.trials.lists import RetrievalList, TrialList
from kinbase.data.trials.submissions import CsvContent
from kinbase.errors import ArgumentError, format_option
from kinbase.matching.ranking import Aggregate
from kinbase.plugins import find_subclasses

if TYPE_CHECKING:
    from kinbase.data.tree import DatasetTree
    from kinbase.evaluation.assessment import Assessment
    from kinbase.evaluation.error_cases import ErrorCase
    from kinbase.metrics.bootstrap import Resampling
    from kinbase.pipelines.recognizer import Recognizer


@dataclass(frozen=True)
class TrackOptions:
    """The options of all tracks. A track lists those that it accepts in `Track.takes`.

    Attributes:
        threshold_options: An explicit threshold, or the criterion to fit one by.
        aggregate: How the scores of a probe's images are combined.
        rerank: Re-rank by the gallery's structure, which is transductive.
        pool: Cluster the listed faces by identity and score the clusters, which is transductive.
        groups: A table of `fid,group`, to report metrics within each group of families.
        by: Columns to report metrics for each value of, as `kinbase.evaluate` describes them.
        attributes: A table of paths, with further columns for `by`.
        mask: The `FACE_REGIONS` to also report the AUC without.
        settings: The user's detection settings. Every track accepts them.
    """

    threshold_options: ThresholdOptions = field(default=ThresholdOptions())
    aggregate: Aggregate = "mean"
    rerank: bool = False
    pool: bool = False
    groups: ListLike | None = None
    by: tuple[str, ...] = ()
    attributes: ListLike | None = None
    mask: tuple[str, ...] = ()
    settings: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        if regions := set(self.mask) - FACE_REGIONS.keys():
            raise ArgumentError(
                f"{format_option('mask')} must be one of {', '.join(FACE_REGIONS)}; "
                f"got {min(regions)}."
            )


@dataclass(frozen=True)
class Sampling:
    """The settings for sampling a track's lists from a data set.

    Attributes:
        count: The number of rows, half of them kin.
        kin: Take typed blood relatives from `mid.csv`, instead of any two members of a family.
        folds: The number of folds; None for a list without folds.
        seed: The random seed.
    """

    count: int = 10_000
    kin: bool = False
    folds: int | None = None
    seed: int = 0


class SubmissionMetadata(TypedDict, total=False):
    """The keys that a track contributes to the result of `submit`."""

    rows: int
    missed_faces: int
    rows_without_face: int
    threshold: float
    kin: int
    gallery: int
    aggregate: Aggregate
    classifier: Literal["head", "means"]
    transductive: bool


@dataclass(frozen=True)
class Submission:
    """The result of `Track.submit`.

    Attributes:
        content: The text of the submission's CSV file, or its chunks to iterate once.
        format_raw_scores: Returns the underlying scores as CSV.
        metadata: Counts and settings for the user.
    """

    content: CsvContent
    format_raw_scores: Callable[[], CsvContent]
    metadata: SubmissionMetadata


@dataclass(frozen=True)
class Evaluation:
    """The result of `Track.evaluate` for one model.

    Attributes:
        assessment: The model's metrics.
        format_raw_scores: Returns the model's scores as CSV.
        find_worst_errors: Returns the most confident errors, up to a count for each kind.
    """

    assessment: Assessment
    format_raw_scores: Callable[[], CsvContent]
    find_worst_errors: Callable[[int], list[ErrorCase]]


class Track(ABC):
    """A task with its lists, its submission format and its metrics.

    In the methods, `root` is the directory, or the embeddings file, that listed paths start from.

    Attributes:
        name: The value of the `track` option that selects this class.
        lists: The options that name its lists, such as ("probes", "gallery").
        takes: The fields of `TrackOptions` that it accepts.
    """

    name: ClassVar[str]
    lists: ClassVar[tuple[str, ...]]
    takes: ClassVar[tuple[str, ...]]

    @classmethod
    @abstractmethod
    def read(cls, lists: Sequence[TableSource], options: TrackOptions) -> Track:
        """Create the track from one table for each of `cls.lists`, in that order."""

    @classmethod
    @abstractmethod
    def sample(cls, tree: DatasetTree, sampling: Sampling) -> Sequence[TrialList | RetrievalList]:
        """Sample a labelled list for each of `cls.lists`."""

    @classmethod
    def default_output(cls) -> str:
        """Return the default file name of a submission."""
        return f"track{cls.name}.zip"

    @abstractmethod
    def submit(self, embedder: Recognizer, root: Path) -> Submission:
        """Score the lists, which need no labels, with the model of `embedder`."""

    @abstractmethod
    def evaluate(
        self, embedders: Sequence[Recognizer], root: Path, resampling: Resampling
    ) -> list[Evaluation]:
        """Assess each model on the same rows and the same resamples."""

    @abstractmethod
    def assess_file(
        self, path: ScoreSource, root: Path | None, resampling: Resampling
    ) -> Assessment:
        """Assess a submission or raw scores from any system. `root` is None without the faces."""


def get_track_class(name: object) -> type[Track]:
    """Return the built-in or plugin track whose name is `str(name)`."""
    track_classes: dict[str, type[Track]] = find_subclasses(Track)
    if str(name) not in track_classes:
        raise ArgumentError(
            f"{format_option('track')} must be one of {', '.join(sorted(track_classes))}; "
            f"got {name}."
        )
    return track_classes[str(name)]


def open_track(name: object, lists: Mapping[str, ListLike | None], options: TrackOptions) -> Track:
    """Check the arguments against what the track accepts, and read its lists.

    Args:
        name: The track's name.
        lists: The value of every list option by its name; None for one that was not passed.
        options: The other options.
    """
    track_class = get_track_class(name)
    tables = {key: to_table_source(value) for key, value in lists.items() if value is not None}
    if tables.keys() != set(track_class.lists):
        required_options = " and ".join(format_option(key) for key in track_class.lists)
        raise ArgumentError(f"Track {name} takes {required_options}, and no other list.")
    _check_options(track_class, options)
    return track_class.read([tables[key] for key in track_class.lists], options)


def _check_options(track_class: type[Track], options: TrackOptions) -> None:
    """Raise `ArgumentError` if an option that the track does not accept has been set."""
    pool_fix = f"remove {format_option('pool')}"
    if "rerank" in track_class.takes:
        pool_fix = f"replace {format_option('pool')} by {format_option('rerank')}"
    reasons = {
        "threshold_options": f"no threshold: remove {format_option('threshold')} and its options",
        "aggregate": f"no probes to aggregate: remove {format_option('aggregate')}",
        "rerank": f"no gallery to rank: remove {format_option('rerank')}",
        "pool": f"no rows to pool: {pool_fix}",
        "groups": f"no non-kin rows: remove {format_option('groups')}",
        "by": f"no rows to break down: remove {format_option('by')}",
        "attributes": f"no rows to break down: remove {format_option('attributes')}",
        "mask": f"no AUC: remove {format_option('mask')}",
    }
    for option in fields(options):
        value = getattr(options, option.name)
        # `groups` may be a DataFrame, which `!=` would compare element by element.
        is_set = value is not None if option.default is None else value != option.default
        if is_set and option.name in reasons and option.name not in track_class.takes:
            raise ArgumentError(f"Track {track_class.name} has {reasons[option.name]}.")
