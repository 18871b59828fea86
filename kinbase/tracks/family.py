"""Family classification: assign each image of a withheld member to one of the known families."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, override

import numpy as np

from kinbase.constants import MAX_SEARCH_SCORES
from kinbase.data.face_table import FaceTable
from kinbase.data.sampling.family_lists import sample_family_lists
from kinbase.data.table_sources import ScoreSource, TableSource
from kinbase.data.tree import DatasetTree
from kinbase.data.trials.family_labels import FamilyLabels
from kinbase.data.trials.lists import RetrievalList
from kinbase.data.trials.reading import read_retrieval_list
from kinbase.data.trials.resolving import resolve_paths
from kinbase.data.trials.submissions import format_matrix_csv
from kinbase.errors import (
    ArgumentError,
    LeakageError,
    LimitExceededError,
    TableError,
    format_option,
    format_truncated_list,
)
from kinbase.evaluation.assessment import Assessment, EvaluatedSystem
from kinbase.evaluation.classification import ClassificationEvaluator
from kinbase.evaluation.error_cases import ErrorCase
from kinbase.evaluation.results import RunStatistics
from kinbase.io.discovery import is_image
from kinbase.io.images import hash_image
from kinbase.leakage import closed_set
from kinbase.matching.vectors import NO_FACE_SCORE, has_face
from kinbase.metrics.bootstrap import Resampling
from kinbase.progress import logger
from kinbase.tracks import Evaluation, Sampling, Submission, Track, TrackOptions

if TYPE_CHECKING:
    from kinbase.pipelines.recognizer import Recognizer

_CLASSIFIER_NOTES = {
    "head": "Families are predicted by the model's trained head.",
    "means": "Families are predicted by the nearest mean of the gallery's embeddings.",
}


class _Fold(NamedTuple):
    """Some probes, and the gallery items that they are classified by."""

    probe_rows: np.ndarray
    gallery_rows: np.ndarray


class _Classification(NamedTuple):
    """One model's result. `scores` has a row for each probe and a column for each family."""

    scores: np.ndarray
    classifier: Literal["head", "means"]
    statistics: RunStatistics
    notes: list[str]


class FamilyTrack(Track):
    """Classifies each probe image. The gallery has the other members' images, with their families.

    If both lists have a `fold` column, a probe is classified by the gallery rows of its own fold.
    """

    name = "family"
    lists = ("probes", "gallery")
    takes = ()

    def __init__(self, probes: RetrievalList, gallery: RetrievalList) -> None:
        self._probes = probes
        self._gallery = gallery
        gallery_families = gallery.require_families().tolist()
        self._classes = FamilyLabels(gallery_families)
        self._gallery_classes = self._classes.get_class_indices(gallery_families)
        if len(probes) * len(self._classes.names) > MAX_SEARCH_SCORES:
            raise LimitExceededError(
                f"{probes.source} and {gallery.source} need more than {MAX_SEARCH_SCORES:,} "
                "scores: split the probes into several lists."
            )
        if directories := [path for path in probes.paths if not is_image(path)]:
            raise TableError(
                f"{probes.source} lists {format_truncated_list(directories)}, but each probe of "
                "this track is one image: list the images."
            )
        self._folds = self._split_folds()

    @classmethod
    @override
    def read(cls, lists: Sequence[TableSource], options: TrackOptions) -> Track:
        return cls(*(read_retrieval_list(source, is_classified=True) for source in lists))

    @classmethod
    @override
    def sample(cls, tree: DatasetTree, sampling: Sampling) -> tuple[RetrievalList, RetrievalList]:
        if sampling.kin:
            raise ArgumentError(f"Track family takes all members: remove {format_option('kin')}.")
        return sample_family_lists(tree, sampling.seed, sampling.folds)

    @classmethod
    @override
    def default_output(cls) -> str:
        return "family.zip"

    @override
    def submit(self, embedder: Recognizer, root: Path) -> Submission:
        images = self._resolve_images(root)
        notes = self._check_probes_are_withheld(images, root, embedder)
        result = self._classify(embedder, root, images)
        for note in (*notes, *result.notes):
            logger.warning("%s", note)
        return Submission(
            format_matrix_csv(self._classes.labels[result.scores.argmax(1), None]),
            partial(format_matrix_csv, result.scores),
            {
                "rows": len(result.scores),
                "missed_faces": result.statistics["missed_faces"],
                "rows_without_face": result.statistics["rows_without_face"],
                "classifier": result.classifier,
                "transductive": False,
            },
        )

    @override
    def evaluate(
        self, embedders: Sequence[Recognizer], root: Path, resampling: Resampling
    ) -> list[Evaluation]:
        images = self._resolve_images(root)
        evaluator = self._create_evaluator(images, resampling)
        list_notes = self._check_probes_are_withheld(images, root, embedders[0])
        evaluations = []
        for recognizer in embedders:
            scores, classifier, statistics, notes = self._classify(recognizer, root, images)
            notes = [_CLASSIFIER_NOTES[classifier], *list_notes, *notes]
            system = EvaluatedSystem.from_model(recognizer.model, statistics, notes)
            evaluations.append(
                Evaluation(
                    evaluator.assess(system, scores),
                    partial(format_matrix_csv, scores),
                    partial(self._find_errors, scores, root, images),
                )
            )
        return evaluations

    @override
    def assess_file(
        self, path: ScoreSource, root: Path | None, resampling: Resampling
    ) -> Assessment:
        images = self._resolve_images(root)
        evaluator = self._create_evaluator(images, resampling)
        system = EvaluatedSystem(path.name, notes=self._check_probes_are_withheld(images, root))
        return evaluator.assess(system, self._classes.read_predictions(path, self._probes))

    def _split_folds(self) -> list[_Fold]:
        probes = self._probes
        gallery = self._gallery
        if gallery.folds is None:
            return [_Fold(np.arange(len(probes)), np.arange(len(gallery)))]
        if probes.folds is None:
            raise TableError(f"{gallery.source} has a `fold` column: add one to {probes.source}.")
        folds = []
        for fold in np.unique(probes.folds):
            gallery_rows = np.flatnonzero(gallery.folds == fold)
            is_absent = ~np.isin(
                range(len(self._classes.names)), self._gallery_classes[gallery_rows]
            )
            if absent_names := [*compress(self._classes.names, is_absent)]:
                raise TableError(
                    f"Fold {fold} of {gallery.source} lacks {format_truncated_list(absent_names)}: "
                    "list every family in every fold."
                )
            folds.append(_Fold(np.flatnonzero(probes.folds == fold), gallery_rows))
        return folds

    def _resolve_images(self, root: Path | None) -> dict[str, list[str]]:
        """Return the images of each listed path. Without `root`, a path stands for itself."""
        images: dict[str, list[str]] = {}
        for items in (self._probes, self._gallery):
            if root:
                images |= resolve_paths(root, items.paths, items.source)
            else:
                images |= {path: [path] for path in items.paths}
        return images

    def _find_shared_probes(
        self, images: dict[str, list[str]], get_key: Callable[[str], Hashable]
    ) -> np.ndarray:
        """Return a mask of the probes whose key, unless it is None, is in their fold's gallery."""
        is_shared = np.zeros(len(self._probes), bool)
        for probe_rows, gallery_rows in self._folds:
            gallery_paths = (self._gallery.paths[row] for row in gallery_rows)
            keys = {get_key(image) for path in gallery_paths for image in images[path]} - {None}
            probe_paths = (self._probes.paths[row] for row in probe_rows)
            is_shared[probe_rows] = [get_key(images[path][0]) in keys for path in probe_paths]
        return is_shared

    def _check_probes_are_withheld(
        self, images: dict[str, list[str]], root: Path | None, recognizer: Recognizer | None = None
    ) -> list[str]:
        """Raise `LeakageError` if the gallery has the probes' people, or return notes on copies."""
        faces = _describe_images(images)

        def get_person(image: str) -> Hashable:
            face = faces[image]
            return (face.family, face.member) if face.member and faces.dataset.certain else image

        if shared := [*compress(self._probes.paths, self._find_shared_probes(images, get_person))]:
            raise LeakageError(
                f"{self._gallery.source} contains the people in {format_truncated_list(shared)}, "
                "which are probes: remove those people from it."
            )
        if not root or not (recognizer or root.is_dir()):
            return []
        if recognizer:
            hashes = recognizer.source.compute_content_hashes(root, [*faces])
        else:
            hashes = [hash_image(root / image) for image in faces]
        is_copy = self._find_shared_probes(images, dict(zip(faces, hashes, strict=True)).get)
        return closed_set.check_few_repeated_probes(
            [*compress(self._probes.paths, is_copy)], len(is_copy), "the gallery", "remove them"
        )

    def _create_evaluator(
        self, images: dict[str, list[str]], resampling: Resampling
    ) -> ClassificationEvaluator:
        families = self._probes.require_families()
        true_classes = self._classes.get_class_indices(families)
        if unknown_families := sorted(set(families[true_classes < 0])):
            raise TableError(
                f"{self._probes.source} has families that {self._gallery.source} lacks "
                f"({format_truncated_list(unknown_families)}): add their other members to it."
            )
        faces = _describe_images(images)
        photos = {path: (face.family, face.photo) for path, face in faces.items() if face.photo}
        other_photo_mask = ~self._find_shared_probes(images, photos.get) if photos else None
        return ClassificationEvaluator(
            self._probes, true_classes, len(self._classes.names), other_photo_mask, resampling
        )

    def _classify(
        self, recognizer: Recognizer, root: Path, images: dict[str, list[str]]
    ) -> _Classification:
        """Score the probes, unless the model was trained on them."""
        from kinbase.pipelines.family_classification import (
            score_by_family_head,
            score_by_family_means,
        )

        embedded, rows_by_path = recognizer.source.embed_entries(root, images)
        embeddings = embedded.face_embeddings
        faces = FaceTable(embedded.paths)
        people = [(face.family, face.member) for face in faces.values()]
        probe_rows = [rows_by_path[path][0] for path in self._probes.paths]
        training_faces = recognizer.model.training_faces
        trained_families = closed_set.find_trained_families(training_faces, embeddings, people)
        notes = closed_set.check_no_training_members(
            training_faces,
            trained_families,
            {people[row] for row in probe_rows},
            self._probes.source,
        )
        notes += _check_few_training_images(
            recognizer, root, sorted({embedded.paths[row] for row in probe_rows})
        )

        # A head knows a family by the name in its paths, which a `fid` column may replace.
        gallery_rows = [rows_by_path[path] for path in self._gallery.paths]
        first_items = np.unique(self._gallery_classes, return_index=True)[1]
        path_families = [people[gallery_rows[item][0]][0] for item in first_items]
        probes = embeddings[probe_rows]
        scores = score_by_family_head(recognizer.model, probes, path_families)
        # Another data set may have the same family names.
        classifier: Literal["head", "means"] = "head"
        if scores is None or not trained_families:
            classifier = "means"
            scores = np.empty((len(probes), len(first_items)), np.float32)
            for fold in self._folds:
                rows = [gallery_rows[item] for item in fold.gallery_rows]
                scores[fold.probe_rows] = score_by_family_means(
                    probes[fold.probe_rows],
                    embeddings[np.concatenate(rows)],
                    self._gallery_classes[fold.gallery_rows].repeat([*map(len, rows)]),
                )
        no_face_mask = ~has_face(probes)
        scores[no_face_mask] = NO_FACE_SCORE
        statistics = RunStatistics(
            missed_faces=int(embedded.no_face_mask.sum()),
            rows_without_face=int(no_face_mask.sum()),
            transductive=False,
        )
        return _Classification(scores, classifier, statistics, notes)

    def _find_errors(
        self, scores: np.ndarray, root: Path, images: dict[str, list[str]], count: int
    ) -> list[ErrorCase]:
        """Return the `count` most confidently misclassified probes."""
        true_classes = self._classes.get_class_indices(self._probes.require_families())
        predicted_classes = scores.argmax(1)
        error_rows = np.flatnonzero(predicted_classes != true_classes)
        cases = []
        for row in error_rows[np.argsort(-scores[error_rows].max(1))[:count]]:
            path = self._probes.paths[row]
            name = f"{path}, taken for {self._classes.names[predicted_classes[row]]}"
            score = float(scores[row].max())
            cases.append(ErrorCase("wrong family", score, [root / images[path][0]], [name]))
        return cases


def _describe_images(images: dict[str, list[str]]) -> FaceTable:
    return FaceTable(sorted({image for paths in images.values() for image in paths}))


def _check_few_training_images(recognizer: Recognizer, root: Path, paths: list[str]) -> list[str]:
    training_faces = recognizer.model.training_faces
    if not len(training_faces.perceptual_hashes):
        return []
    is_training_image = training_faces.contains(
        recognizer.source.compute_hash_variants(root, paths)
    )
    return closed_set.check_few_repeated_probes(
        [*compress(paths, is_training_image)],
        len(paths),
        "the model's training set",
        closed_set.TRAINING_FIX,
    )
