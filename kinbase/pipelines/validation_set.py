"""The labelled lists on which a model is selected and calibrated."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from kinbase.calibration.thresholds import ThresholdCriterion
from kinbase.data.face_table import FaceTable
from kinbase.data.table_sources import ListLike
from kinbase.data.trials.lists import Task, TrialList, encode_entries
from kinbase.data.trials.reading import read_pairs, read_triplets
from kinbase.data.trials.resolving import resolve_labeled_trials
from kinbase.embedding.collapse import check_no_collapse, get_family_groups
from kinbase.errors import TableError
from kinbase.graph import Graph
from kinbase.leakage.training_faces import TrainingFaces
from kinbase.matching.labeled_embeddings import LabeledEmbeddings
from kinbase.matching.scorers import Scorer
from kinbase.metrics.roc import RocCurve
from kinbase.models.loading import LoadedModel
from kinbase.models.precomputed import PrecomputedEmbeddings
from kinbase.pipelines.recognizer import Recognizer
from kinbase.progress import logger


def read_validation_lists(
    pairs: ListLike | None, triplets: ListLike | None
) -> dict[Task, TrialList]:
    """Read the lists that are not None, and return them by task."""
    trial_lists: dict[Task, TrialList] = {}
    if pairs is not None:
        trial_lists["pairs"] = read_pairs(pairs)
    if triplets is not None:
        trial_lists["triplets"] = read_triplets(triplets)
    return trial_lists


class ValidationSet:
    """Labelled lists, resolved to images. Its methods take an embedding for each of `image_paths`.

    Attributes:
        root: The directory that the paths are relative to.
        criterion: How thresholds are selected on the lists.
        trial_lists: The lists by task, with each row of members expanded to rows of images.
        image_paths: The distinct images of all lists, sorted.
        face_table: The family, member and photo of each image.
        image_indices: For each task, its rows as indices into `image_paths`.
    """

    def __init__(
        self, root: Path, trial_lists: Mapping[Task, TrialList], criterion: ThresholdCriterion
    ) -> None:
        for trial_list in trial_lists.values():
            if criterion.per_type and trial_list.types is None:
                raise TableError(
                    f"Thresholds per type need a `ptype` column in {trial_list.source}."
                )
        resolved_trials = {
            task: resolve_labeled_trials(root, trial_list)
            for task, trial_list in trial_lists.items()
        }
        self.root = root
        self.criterion = criterion
        self.trial_lists = {task: trials.trial_list for task, trials in resolved_trials.items()}
        self.image_paths = sorted(
            {path for trials in resolved_trials.values() for path in trials.image_paths}
        )
        self.face_table = FaceTable(self.image_paths)
        self.image_indices = {
            task: encode_entries(trial_list.entries, self.image_paths)
            for task, trial_list in self.trial_lists.items()
        }

    def check_no_overlap(self, training_faces: TrainingFaces, recognizer: Recognizer) -> None:
        """Raise LeakageError if the lists overlap `training_faces`, and log any minor overlap."""
        list_names = dict.fromkeys(trial_list.source for trial_list in self.trial_lists.values())
        families = [face.family for face in self.face_table.values()]
        notes = recognizer.check_no_training_overlap(
            " or ".join(list_names), self.root, self.image_paths, families, training_faces
        )
        for note in notes:
            logger.warning("%s", note)

    def record_images(
        self, network: Graph | PrecomputedEmbeddings, use_cache: bool
    ) -> Graph | PrecomputedEmbeddings:
        """Return `network`; if it is precomputed, with the hashes of the images below `root`."""
        if isinstance(network, Graph):
            return network
        return network.record_images(self.root, self.image_paths, use_cache)

    def label_embeddings(self, embeddings: np.ndarray) -> LabeledEmbeddings:
        """Attach the family and member labels that the paths and the lists' kin rows imply."""
        # A triplet counts as the pair of its first parent and its child.
        pairs = np.concatenate([rows[:, [0, -1]] for rows in self.image_indices.values()])
        labels = np.concatenate(
            [trial_list.require_labels() for trial_list in self.trial_lists.values()]
        )
        family_labels, member_labels = self.face_table.compute_identity_labels(pairs, labels)
        return LabeledEmbeddings(embeddings, family_labels, member_labels)

    def compute_auc(self, embeddings: np.ndarray, scorer: Scorer, model: LoadedModel) -> float:
        """Return the AUC of `scorer` on the pairs.

        Raises:
            CollapsedEmbeddingsError: The embeddings, which derive from `model`, are all alike.
        """
        check_no_collapse(embeddings, get_family_groups(self.face_table), model)
        trial_list = self.trial_lists["pairs"]
        scores = scorer.rows(embeddings, self.image_indices["pairs"], trial_list.types)
        return RocCurve(scores, trial_list.require_labels()).compute_auc()
