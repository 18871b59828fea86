"""The base class of the pair and triplet tracks, in which a threshold classifies each row."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, override

import numpy as np

from kinbase.calibration.thresholds import ThresholdOptions, Thresholds
from kinbase.data.family_groups import read_family_groups
from kinbase.data.sampling.folds import sample_in_folds
from kinbase.data.table_sources import ScoreSource
from kinbase.data.tree import DatasetTree
from kinbase.data.trials.lists import Task, TrialList
from kinbase.data.trials.predictions import read_predictions
from kinbase.data.trials.resolving import ResolvedTrials, resolve_labeled_trials, resolve_paths
from kinbase.data.trials.submissions import (
    format_decisions_csv,
    format_image_scores_csv,
    format_scores_csv,
)
from kinbase.errors import ArgumentError, NotCalibratedError, format_option
from kinbase.evaluation.assessment import Assessment, EvaluatedSystem
from kinbase.evaluation.decisions import Decisions, classify_trials
from kinbase.evaluation.error_cases import find_verification_errors
from kinbase.evaluation.hard_negatives import ScoringContext
from kinbase.evaluation.optimism import ListIdentity
from kinbase.evaluation.results import RunStatistics
from kinbase.evaluation.verification import VerificationEvaluator
from kinbase.matching.pooling import pool_by_identity
from kinbase.matching.vectors import drop_faceless_indices
from kinbase.metrics.bootstrap import Resampling
from kinbase.progress import logger
from kinbase.tracks import Evaluation, Sampling, Submission, SubmissionMetadata, Track, TrackOptions
from kinbase.tracks.row_groups import RowGrouper

if TYPE_CHECKING:
    from kinbase.embedding.results import ImageEmbeddings
    from kinbase.matching.scorers import Scorer
    from kinbase.models.loading import LoadedModel
    from kinbase.pipelines.recognizer import Recognizer

_REORDERED_NOTE = (
    "The rows were matched to the list's. They are not in the order of its `index`, and the "
    "organisers go by position: sort them before uploading."
)


@dataclass(frozen=True)
class ComparisonTrack(Track):
    """A verification track. A subclass defines `name`, `lists`, `task`, `read` and `sample_rows`.

    Attributes:
        trial_list: The pairs or triplets, of images or of members.
        options: The user's options.
        task: Selects which of a model directory's thresholds applies.
    """

    trial_list: TrialList
    options: TrackOptions = field(default_factory=TrackOptions)

    task: ClassVar[Task]
    takes = ("threshold_options", "groups", "pool", "by", "attributes", "mask")

    @classmethod
    @abstractmethod
    def sample_rows(cls, tree: DatasetTree, count: int, sampling: Sampling) -> TrialList:
        """Sample `count` labelled rows from `tree`, which may hold just one fold's families."""

    @classmethod
    @override
    def sample(cls, tree: DatasetTree, sampling: Sampling) -> list[TrialList]:
        sample_rows = partial(cls.sample_rows, sampling=sampling)
        if sampling.folds is None:
            trial_list = sample_rows(tree, sampling.count)
        else:
            trial_list = sample_in_folds(
                sample_rows, tree, sampling.count, sampling.folds, sampling.seed
            )
        if len(trial_list) < sampling.count - 1:  # an odd count is rounded down
            logger.warning("The families gave only %d distinct, balanced rows.", len(trial_list))
        return [trial_list]

    def score(self, embedder: Recognizer, root: Path) -> tuple[np.ndarray, SubmissionMetadata]:
        """Return each row's score, and counts of the images and rows without a face.

        A row of members gets the mean score of their images.
        """
        trial_list = self.trial_list
        paths = trial_list.get_paths()
        images_by_path = resolve_paths(root, paths, trial_list.source)
        embedded, indices_by_path = embedder.source.embed_entries(root, images_by_path)
        image_groups = list(indices_by_path.values())
        rows = trial_list.path_indices
        scorer = embedder.load_scorer(root, embedded.paths)
        embeddings, scorer = self._prepare_scoring(embedder.model, embedded, scorer)
        scores = scorer.rows_of_people(embeddings, image_groups, rows, trial_list.types)
        _, has_face_mask = drop_faceless_indices(embeddings, image_groups)
        return scores, {
            "rows": len(scores),
            "missed_faces": int(embedded.no_face_mask.sum()),
            "rows_without_face": int((~has_face_mask[rows]).any(1).sum()),
            "transductive": self.options.pool,
        }

    @override
    def submit(self, embedder: Recognizer, root: Path) -> Submission:
        thresholds = self._get_submission_thresholds(embedder.model)
        scores, metadata = self.score(embedder, root)
        is_kin = thresholds.classify(scores, self.trial_list.types)
        return Submission(
            format_decisions_csv(self.trial_list, is_kin),
            partial(format_scores_csv, self.trial_list, scores),
            {**metadata, "threshold": thresholds.overall, "kin": int(is_kin.sum())},
        )

    @override
    def evaluate(
        self, embedders: Sequence[Recognizer], root: Path, resampling: Resampling
    ) -> list[Evaluation]:
        trials = resolve_labeled_trials(root, self.trial_list)
        families = [face.family for face in trials.trial_list.faces.values()]
        # Every model is checked for leakage before any of them is run.
        overlap_notes = [
            recognizer.check_no_training_overlap(
                self.trial_list.source, root, trials.image_paths, families
            )
            for recognizer in embedders
        ]
        evaluator = self._create_evaluator(trials.trial_list, root, resampling)
        return [
            self._evaluate_model(recognizer, root, trials, evaluator, notes)
            for recognizer, notes in zip(embedders, overlap_notes, strict=True)
        ]

    @override
    def assess_file(
        self, path: ScoreSource, root: Path | None, resampling: Resampling
    ) -> Assessment:
        predictions = read_predictions(path, self.trial_list)
        trial_list = predictions.trial_list
        evaluator = self._create_evaluator(trial_list, root, resampling)
        notes = [_REORDERED_NOTE] if predictions.is_reordered else []
        if unscored_count := np.isin(self.trial_list.index, trial_list.index, invert=True).sum():
            notes.append(
                f"The file has no images for {unscored_count:,} of the list's rows of members."
            )
        system = EvaluatedSystem(path.name, notes=notes)

        threshold_options = self.options.threshold_options
        if not predictions.are_decisions:
            decisions = classify_trials(predictions.values, trial_list, threshold_options)
            assessment = evaluator.assess(system, predictions.values, decisions)
            return self._name_columns(assessment, predictions.column)
        if threshold_options != ThresholdOptions():
            raise ArgumentError(
                f"{path} holds decisions, not scores: remove the threshold options."
            )
        is_kin = predictions.values == 1
        decisions = Decisions(is_kin, np.ones(len(is_kin)), "already applied")
        return self._name_columns(evaluator.assess(system, None, decisions), predictions.column)

    def _create_evaluator(
        self, trial_list: TrialList, root: Path | None, resampling: Resampling
    ) -> VerificationEvaluator:
        breakdowns = RowGrouper(trial_list, self.options, root).build_breakdowns()
        return VerificationEvaluator(
            trial_list, root, resampling, self._group_by_family, breakdowns
        )

    def _name_columns(
        self, assessment: Assessment, prediction_column: str | None = None
    ) -> Assessment:
        """Return `assessment` with the names of the columns that were graded in its result."""
        result = assessment.result.copy()
        if self.trial_list.label_column:
            result["label_column"] = self.trial_list.label_column
        if prediction_column:
            result["prediction_column"] = prediction_column
        return replace(assessment, result=result)

    @cached_property
    def _group_by_family(self) -> dict[str, str] | None:
        return None if self.options.groups is None else read_family_groups(self.options.groups)

    def _prepare_scoring(
        self, model: LoadedModel, embedded: ImageEmbeddings, scorer: Scorer
    ) -> tuple[np.ndarray, Scorer]:
        """Return the embeddings to score and their scorer, both of which `options.pool` changes."""
        if self.options.pool:
            return pool_by_identity(embedded.face_embeddings, model.identity_space, scorer)
        return embedded.face_embeddings, scorer

    def _get_submission_thresholds(self, model: LoadedModel) -> Thresholds:
        if (threshold := self.options.threshold_options.threshold) is not None:
            return Thresholds.from_value(threshold)
        if calibration := model.get_calibration(self.task, self.options.pool):
            return calibration.thresholds
        kind = "pooled threshold" if self.options.pool else "threshold"
        raise NotCalibratedError(
            f"{model.name} has no {kind} for track {self.name}: run "
            f"`kinbase calibrate --{self.task}`, or pass {format_option('threshold')}."
        )

    def _evaluate_model(
        self,
        recognizer: Recognizer,
        root: Path,
        trials: ResolvedTrials,
        evaluator: VerificationEvaluator,
        overlap_notes: list[str],
    ) -> Evaluation:
        model = recognizer.model
        trial_list = trials.trial_list
        is_pooled = self.options.pool
        embedded = recognizer.source.embed_paths(root, trials.image_paths)
        scorer = recognizer.load_scorer(root, embedded.paths)
        embeddings, scorer = self._prepare_scoring(model, embedded, scorer)
        scores = scorer.rows(embeddings, trials.image_indices, trial_list.types)
        decisions = self._classify_model_scores(model, scores, trial_list)
        notes = list(overlap_notes)
        masked_scores = {
            region: self._score_masked_faces(recognizer, root, trials, embedded, region)
            for region in self.options.mask
        }
        if is_pooled:
            notes.append(
                f"These figures are transductive: {format_option('pool', True)} clustered the "
                "listed faces into people."
            )
        statistics = RunStatistics(
            missed_faces=int(embedded.no_face_mask.sum()),
            rows_without_face=int(embedded.no_face_mask[trials.image_indices].any(1).sum()),
            skipped_members=trials.skipped_member_count,
            transductive=is_pooled,
        )
        system = EvaluatedSystem.from_model(model, statistics, notes)
        context = ScoringContext(embeddings, scorer, None if is_pooled else model.calibrator)

        # After rows of members were expanded, `index` no longer identifies a row.
        has_original_rows = np.array_equal(trial_list.index, self.trial_list.index)
        format_scores = format_scores_csv if has_original_rows else format_image_scores_csv
        return Evaluation(
            self._name_columns(evaluator.assess(system, scores, decisions, context, masked_scores)),
            partial(format_scores, trial_list, scores),
            partial(find_verification_errors, scores, decisions.is_kin, trial_list, root),
        )

    def _score_masked_faces(
        self,
        recognizer: Recognizer,
        root: Path,
        trials: ResolvedTrials,
        unmasked: ImageEmbeddings,
        region: str,
    ) -> np.ndarray:
        """Return each row's score with `region` masked in all its faces."""
        from kinbase.pipelines.masking import CropScorer

        crop_scorer = CropScorer(recognizer, recognizer.source.settings.cache)
        embeddings, scorer = crop_scorer.embed_masked_faces(root, trials.image_paths, region)
        masked = replace(unmasked, embeddings=embeddings)
        embeddings, scorer = self._prepare_scoring(recognizer.model, masked, scorer)
        return scorer.rows(embeddings, trials.image_indices, trials.trial_list.types)

    def _classify_model_scores(
        self, model: LoadedModel, scores: np.ndarray, trial_list: TrialList
    ) -> Decisions:
        """Apply the model's stored threshold, unless an option is set or the list has folds."""
        options = self.options.threshold_options
        calibration = model.get_calibration(self.task, self.options.pool)
        if not calibration or options != ThresholdOptions() or trial_list.folds is not None:
            return classify_trials(scores, trial_list, options)
        identity = ListIdentity(trial_list.faces.get_families(), trial_list.compute_fingerprint)
        overlap = identity.find_overlap(calibration.list_hash, calibration.families)
        threshold_source = f"from the model directory, fitted at {calibration.criterion}"
        return Decisions.from_thresholds(
            calibration.thresholds,
            scores,
            trial_list,
            threshold_source,
            is_fitted_on_same_rows=overlap == "rows",
            is_fitted_on_same_families=overlap is not None,
        )
