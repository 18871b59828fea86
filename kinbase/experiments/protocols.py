"""Protocols: which rows each model is trained on, is selected on and is tested on."""

import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from kinbase.data.face_table import FaceTable
from kinbase.data.sampling.folds import join_as_folds
from kinbase.data.sampling.partitions import (
    convert_to_pairs,
    get_row_families,
    label_families,
    select_part,
)
from kinbase.data.table_sources import InMemoryTable
from kinbase.data.tree import read_dataset_tree
from kinbase.data.trials.lists import Task, TrialList
from kinbase.data.trials.reading import read_any_list
from kinbase.data.trials.resolving import resolve_labeled_trials
from kinbase.errors import (
    DatasetError,
    InsufficientDataError,
    LeakageError,
    TableError,
    format_truncated_list,
)
from kinbase.io.discovery import require_images
from kinbase.tracks.search import SearchTrack
from kinbase.training.data.preparation import read_training_set
from kinbase.training.data.training_set import TrainingSet
from kinbase.training.recipe import AnyRecipe

type TrialLists = Mapping[Task, TrialList]

# The part of the training folds' families that selects a model. It is never below two families.
_VALIDATION_FRACTION = 1 / 8
_MAX_VALIDATION_DRAWS = 100


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The images below `root` that `pairs` lists, or those of `families`, or else all."""

    root: Path
    pairs: TrialList | None = None
    families: set[str] | None = None

    def read(self, recipe: AnyRecipe) -> TrainingSet:
        """Return the training set for `recipe`."""
        if self.pairs is not None:
            return TrainingSet.from_pair_list(self.root, self.pairs)
        if self.families is not None:
            training_set = TrainingSet.from_tree(read_dataset_tree(self.root))
            return training_set.select_families(self.families)
        return read_training_set(self.root, recipe)


@dataclass(frozen=True, kw_only=True, eq=False)
class Split:
    """The data of one model. No two of its training, validation and test rows share a family.

    Attributes:
        name: The name of its model directory, such as "fold-1".
        training: The training data; None if there is none, so that no recipe can run.
        validation_lists: The rows that select a trained model and fit its thresholds.
        fitting_lists: The rows that fit the thresholds of a model that is not trained here.
        test_rows: For each of the protocol's test lists, the indices that this model is tested on.
        probe_rows: The same for the protocol's probes.
    """

    name: str
    training: TrainingData | None
    validation_lists: TrialLists
    fitting_lists: TrialLists = field(default_factory=dict)
    test_rows: Mapping[Task, np.ndarray] = field(default_factory=dict)
    probe_rows: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Protocol:
    """Test lists, and the splits that together test each of their rows once.

    Attributes:
        validation_root: The directory of the faces in the validation and fitting lists.
        test_root: The directory of the test faces.
        test_lists: The reported rows. With several splits, their `folds` tell which tests each.
        splits: The splits.
        search: The reported probes and their gallery, if any.
        is_standard: Whether this is a data set's own protocol. As in its literature, thresholds
            then maximise accuracy, which is averaged over folds and then over relation types.
        notes: What a reader of the figures must know about the protocol.
    """

    validation_root: Path
    test_root: Path
    test_lists: TrialLists
    splits: list[Split]
    search: SearchTrack | None = None
    is_standard: bool = False
    notes: list[str] = field(default_factory=list)

    def list_test_images(self) -> list[str]:
        """Return the sorted paths of the images in the test lists and in the search."""
        path_lists = [trials.get_paths() for trials in self.test_lists.values()]
        if self.search:
            path_lists += self.search.locate(self.test_root).values()
        return sorted({path for paths in path_lists for path in paths})


def renumber_rows(trial_list: TrialList) -> TrialList:
    """Return `trial_list` with a new `index` if its own repeats, as after members were expanded."""
    if len(np.unique(trial_list.index)) == len(trial_list):
        return trial_list
    return replace(trial_list, index=np.arange(len(trial_list)))


def build_hold_out_protocol(
    training: TrainingData | None,
    validation_root: Path,
    validation_lists: TrialLists,
    test_root: Path,
    test_lists: TrialLists,
    search: SearchTrack | None,
) -> Protocol:
    """Select one model on the validation lists, and test it on the test lists."""
    split = Split(
        name="model",
        training=training,
        validation_lists=validation_lists,
        fitting_lists=validation_lists,
        test_rows={task: np.arange(len(trials)) for task, trials in test_lists.items()},
        probe_rows=np.arange(len(search.probes)) if search else None,
    )
    return Protocol(
        validation_root=validation_root,
        test_root=test_root,
        test_lists={task: replace(trials, folds=None) for task, trials in test_lists.items()},
        splits=[split],
        search=search,
    )


def build_cross_fitting_protocol(
    training: TrainingData | None, root: Path, trial_lists: TrialLists, search: SearchTrack | None
) -> Protocol:
    """Halve the validation families, and test each half with a model selected on the other."""
    family_by_path = label_families(trial_lists.values())
    row_counts = Counter(family_by_path[first] for first, _ in trial_lists["pairs"].entries)
    families_by_size = sorted(set(family_by_path.values()), key=lambda family: -row_counts[family])
    notes = ["Each half of the validation families is tested with a model selected on the other."]
    halves: list[dict[Task, TrialList]] = [{}, {}]
    test_lists = {}
    for task, trial_list in trial_lists.items():
        redrawn_count = 0
        for index, half in enumerate(halves):
            half[task], count = select_part(trial_list, family_by_path, families_by_size[index::2])
            _check_both_classes(half[task], "each half of its families")
            redrawn_count += count
        test_lists[task] = join_as_folds([half[task] for half in halves])
        notes.append(
            f"Of the {len(trial_list):,} listed {task}, {redrawn_count:,} negatives that spanned "
            "the halves got another last face, and "
            f"{len(trial_list) - len(test_lists[task]):,} rows were left out."
        )

    splits = []
    for fold, validation_lists in enumerate(reversed(halves), 1):
        splits.append(
            Split(
                name=f"half-{fold}",
                training=training,
                validation_lists=validation_lists,
                fitting_lists=validation_lists,
                test_rows={
                    task: np.flatnonzero(trials.folds == fold)
                    for task, trials in test_lists.items()
                },
                probe_rows=_select_probes(search, halves[1], fold) if search else None,
            )
        )
    return Protocol(
        validation_root=root,
        test_root=root,
        test_lists=test_lists,
        splits=splits,
        search=search,
        notes=notes,
    )


def read_standard_protocol(root: Path) -> Protocol:
    """Return the protocol of the data set whose download is in `root`."""
    images = require_images(root)
    rows = FaceTable(images).dataset.read_protocol(root, images)
    trial_list = read_any_list(InMemoryTable(str(root), rows)) if rows else None
    if not isinstance(trial_list, TrialList):
        raise DatasetError(
            f"{root} is not a download of KinFaceW, TSKinFace or Cornell KinFace, so it has no "
            "standard protocol: name a list with a `fold` column."
        )
    return build_fold_protocol(root, trial_list, restricted=True, is_standard=True)


def build_fold_protocol(
    root: Path, trial_list: TrialList, restricted: bool, is_standard: bool = False
) -> Protocol:
    """Test on each fold, after training on the others with a few of their families held out.

    Args:
        root: The directory of the listed faces.
        trial_list: Labelled pairs or triplets, with folds.
        restricted: Train on the listed rows only. That also applies if the paths name no families.
        is_standard: Whether the list is a data set's own. It may then have a family in two folds,
            which is left out of training while it is tested.
    """
    if trial_list.folds is None or len(set(trial_list.folds)) < 2:
        raise TableError(
            f"{trial_list.source} needs a `fold` column with two folds or more, such as "
            "`kinbase pairs --kin --folds 5` writes."
        )
    trial_list = resolve_labeled_trials(root, trial_list).trial_list
    task: Task = "pairs" if len(trial_list.path_columns) == 2 else "triplets"
    family_by_path = label_families([trial_list])
    row_families = get_row_families(trial_list, family_by_path)
    faces = trial_list.faces
    has_family_directories = len(faces.get_families()) == len(set(family_by_path.values()))

    splits = []
    for fold in np.unique(np.asarray(trial_list.folds)).tolist():
        test_rows = np.flatnonzero(trial_list.folds == fold)
        trial_list.take(test_rows).require_labels()
        has_test_family = np.isin(row_families, row_families[test_rows])
        if not is_standard:
            _check_no_shared_family(trial_list, has_test_family, fold)
        other_trials = replace(trial_list.take(np.flatnonzero(~has_test_family.any(1))), folds=None)
        training_trials, validation_trials = _hold_out_families(other_trials, family_by_path)
        training = TrainingData(root, pairs=convert_to_pairs(training_trials))
        if has_family_directories and not restricted:
            families = other_trials.faces.get_families() - validation_trials.faces.get_families()
            training = TrainingData(root, families=families)
        splits.append(
            Split(
                name=f"fold-{fold}",
                training=training,
                validation_lists={
                    "pairs": convert_to_pairs(validation_trials),
                    task: validation_trials,
                },
                fitting_lists={task: other_trials},
                test_rows={task: test_rows},
            )
        )
    return Protocol(
        validation_root=root,
        test_root=root,
        test_lists={task: trial_list},
        splits=splits,
        is_standard=is_standard,
    )


def _hold_out_families(
    trial_list: TrialList, family_by_path: Mapping[str, int]
) -> tuple[TrialList, TrialList]:
    """Return listed rows to train on, and rows of a few other families to validate on."""
    row_families = get_row_families(trial_list, family_by_path)
    families = np.unique(row_families[trial_list.require_labels() == 1, 0]).tolist()
    validation_count = max(2, round(_VALIDATION_FRACTION * len(families)))
    if len(families) < validation_count + 2:
        raise InsufficientDataError(
            f"{trial_list.source} leaves {len(families)} families outside a fold, and training "
            "needs 4: list more families."
        )
    rng = random.Random(0)
    for _ in range(_MAX_VALIDATION_DRAWS):  # two families may have no relation type in common
        validation_families = rng.sample(families, validation_count)
        validation_trials, _ = select_part(trial_list, family_by_path, validation_families)
        if not np.all(validation_trials.labels):
            break
    _check_both_classes(validation_trials, "the families that validate")
    training_rows = np.flatnonzero(~np.isin(row_families, validation_families).any(1))
    return trial_list.take(training_rows), validation_trials


def _check_both_classes(part: TrialList, description: str) -> None:
    if len(np.unique(np.asarray(part.labels))) < 2:
        raise InsufficientDataError(
            f"{part.source} has too few families to give {description} both kin and non-kin "
            "rows: list more families."
        )


def _check_no_shared_family(trial_list: TrialList, has_fold_family: np.ndarray, fold: int) -> None:
    """Raise `LeakageError` if a face that `has_fold_family` marks is in a row of another fold."""
    is_shared = has_fold_family & np.not_equal(np.asarray(trial_list.folds), fold)[:, None]
    paths = {trial_list.entries[row][column] for row, column in np.argwhere(is_shared)}
    if names := sorted({trial_list.faces[path].family or path for path in paths}):
        raise LeakageError(
            f"{trial_list.source} has {format_truncated_list(names)} in two folds: keep each "
            "family in one fold."
        )


def _select_probes(search: SearchTrack, second_half: TrialLists, fold: int) -> np.ndarray:
    """Return the probes of one half. Those of families in neither half belong to the first."""
    families = {name for trials in second_half.values() for name in trials.faces.get_families()}
    faces = FaceTable(search.probes.paths)
    is_in_second_half = np.array([faces[path].family in families for path in search.probes.paths])
    return np.flatnonzero(is_in_second_half == (fold == 2))
