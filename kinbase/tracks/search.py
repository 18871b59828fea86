"""RFIW's track 3, search and retrieval: rank a gallery so that each probe's family comes first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, override

import numpy as np

from kinbase.constants import MAX_SEARCH_SCORES
from kinbase.data.face_table import FaceTable
from kinbase.data.sampling.retrieval_lists import sample_retrieval_lists
from kinbase.data.table_sources import ScoreSource, TableSource
from kinbase.data.tree import DatasetTree
from kinbase.data.trials.lists import RetrievalList
from kinbase.data.trials.reading import read_retrieval_list
from kinbase.data.trials.resolving import resolve_paths
from kinbase.data.trials.retrieval_scores import read_retrieval_scores
from kinbase.data.trials.submissions import format_matrix_csv
from kinbase.errors import (
    ArgumentError,
    LeakageError,
    LimitExceededError,
    format_option,
    format_truncated_list,
)
from kinbase.evaluation.assessment import Assessment, EvaluatedSystem
from kinbase.evaluation.error_cases import find_retrieval_errors
from kinbase.evaluation.results import RunStatistics
from kinbase.evaluation.retrieval import RetrievalEvaluator
from kinbase.io.images import hash_image
from kinbase.matching.ranking import rank_gallery, score_probes
from kinbase.matching.reranking import rerank_gallery
from kinbase.matching.scorers.cosine import CosineScorer
from kinbase.matching.shortlist import rescore_shortlists
from kinbase.matching.vectors import NO_FACE_SCORE, average_groups, drop_faceless_indices, unit
from kinbase.metrics.bootstrap import Resampling
from kinbase.tracks import Evaluation, Sampling, Submission, Track, TrackOptions

if TYPE_CHECKING:
    from kinbase.pipelines.recognizer import Recognizer

# FIW itself repeats a few images, so this fraction of the probes may have a copy in the gallery.
_MAX_DUPLICATED_PROBE_FRACTION = 0.05


@dataclass(frozen=True)
class SearchTrack(Track):
    """Ranks a gallery for each probe. An item of either list is an image or a directory of them."""

    probes: RetrievalList
    gallery: RetrievalList
    options: TrackOptions = field(default_factory=TrackOptions)

    name = "3"
    lists = ("probes", "gallery")
    takes = ("aggregate", "rerank")

    def __post_init__(self) -> None:
        score_count = len(self.probes) * len(self.gallery)
        if score_count > MAX_SEARCH_SCORES:
            raise LimitExceededError(
                f"{self.probes.source} and {self.gallery.source} need {score_count:,} scores, and "
                f"at most {MAX_SEARCH_SCORES:,} are supported: split the probes into lists of "
                f"{MAX_SEARCH_SCORES // len(self.gallery):,} or fewer."
            )

    @classmethod
    @override
    def read(cls, lists: Sequence[TableSource], options: TrackOptions) -> Track:
        return cls(read_retrieval_list(lists[0]), read_retrieval_list(lists[1]), options)

    @classmethod
    @override
    def sample(cls, tree: DatasetTree, sampling: Sampling) -> tuple[RetrievalList, RetrievalList]:
        if sampling.folds:
            raise ArgumentError(f"Track 3 has no folds: remove {format_option('folds')}.")
        return sample_retrieval_lists(tree, sampling.seed, sampling.kin)

    def locate(self, root: Path) -> dict[str, list[str]]:
        """Return the images of every probe and gallery item, relative to `root`."""
        probe_images = resolve_paths(root, self.probes.paths, self.probes.source)
        gallery_images = resolve_paths(root, self.gallery.paths, self.gallery.source)
        return probe_images | gallery_images

    def score(self, embedder: Recognizer, root: Path) -> tuple[np.ndarray, RunStatistics]:
        """Return scores of shape (probes, gallery), and counts of what has no face.

        A probe without a face scores 0, and a gallery item without a face is ranked last.
        """
        shortlist_size = embedder.model.scorer.shortlist_size
        scorer = CosineScorer() if shortlist_size else embedder.model.scorer
        embedded, indices_by_path = embedder.source.embed_entries(root, self.locate(root))
        embeddings = embedded.face_embeddings
        no_face_count = int(embedded.no_face_mask.sum())
        probe_groups, probe_has_face = drop_faceless_indices(
            embeddings, [indices_by_path[path] for path in self.probes.paths]
        )
        gallery_groups, gallery_has_face = drop_faceless_indices(
            embeddings, [indices_by_path[path] for path in self.gallery.paths]
        )
        score_pairs = None
        if shortlist_size:
            score_pairs = partial(_score_image_pairs, embedder, root, embedded.paths, embeddings)
        probe_embeddings = [embeddings[list(group)] for group in probe_groups]
        score_features = partial(
            score_probes, scorer, probe_embeddings, aggregate=self.options.aggregate
        )
        if self.options.rerank:
            groups_with_face = list(compress(gallery_groups, gallery_has_face))
            gallery_means = average_groups(unit(embeddings), groups_with_face or gallery_groups)
            del embedded, embeddings  # a large gallery leaves no memory for another copy
            reranked_scores = rerank_gallery(
                lambda candidates: score_features(scorer.features(candidates)),
                gallery_means,
                embedder.model.identity_space,
            )
            scores = np.zeros((len(probe_groups), len(gallery_groups)), np.float32)
            scores[:, gallery_has_face] = reranked_scores[:, : gallery_has_face.sum()]
        else:
            scores = score_features(average_groups(scorer.features(embeddings), gallery_groups))
        if score_pairs:
            scores[:, ~gallery_has_face] = scores.min() - 1
            scores = rescore_shortlists(
                scores,
                probe_groups,
                gallery_groups,
                score_pairs,
                shortlist_size=shortlist_size,
                aggregate=self.options.aggregate,
            )
        scores[~probe_has_face] = 0
        scores[:, ~gallery_has_face] = min(NO_FACE_SCORE, float(scores.min()))
        return scores, {
            "missed_faces": no_face_count,
            "rows_without_face": int((~probe_has_face).sum() + (~gallery_has_face).sum()),
            "transductive": self.options.rerank,
        }

    @override
    def submit(self, embedder: Recognizer, root: Path) -> Submission:
        scores, statistics = self.score(embedder, root)
        # One probe at a time, so that all rankings of a large gallery are never in memory.
        rankings = (self.gallery.index[rank_gallery(row[None])[0]] for row in scores)
        return Submission(
            format_matrix_csv(rankings),
            partial(format_matrix_csv, scores),
            {
                "rows": len(scores),
                "missed_faces": statistics["missed_faces"],
                "rows_without_face": statistics["rows_without_face"],
                "gallery": len(self.gallery),
                "aggregate": self.options.aggregate,
                "transductive": self.options.rerank,
            },
        )

    @override
    def evaluate(
        self, embedders: Sequence[Recognizer], root: Path, resampling: Resampling
    ) -> list[Evaluation]:
        images_by_path = self.locate(root)
        duplicate_notes = self._check_no_probes_in_gallery(images_by_path, root, embedders[0])
        family_by_image = {
            image: family
            for items in (self.probes, self.gallery)
            for path, family in zip(items.paths, items.require_families().tolist(), strict=True)
            for image in images_by_path[path]
        }
        list_name = f"{self.probes.source} or {self.gallery.source}"
        # Every model is checked for leakage before any of them is run.
        overlap_notes = [
            recognizer.check_no_training_overlap(
                list_name, root, list(family_by_image), list(family_by_image.values())
            )
            for recognizer in embedders
        ]
        evaluator = RetrievalEvaluator(self.probes, self.gallery, root, resampling)
        return [
            self._evaluate_model(recognizer, root, evaluator, duplicate_notes + notes)
            for recognizer, notes in zip(embedders, overlap_notes, strict=True)
        ]

    @override
    def assess_file(
        self, path: ScoreSource, root: Path | None, resampling: Resampling
    ) -> Assessment:
        evaluator = RetrievalEvaluator(self.probes, self.gallery, root, resampling)
        if root:
            images_by_path = self.locate(root)
        else:
            images_by_path = {item: [item] for item in (*self.probes.paths, *self.gallery.paths)}
        notes = self._check_no_probes_in_gallery(images_by_path, root)
        scores = read_retrieval_scores(path, self.probes, self.gallery)
        return evaluator.assess(EvaluatedSystem(path.name, notes=notes), scores)

    def _evaluate_model(
        self, recognizer: Recognizer, root: Path, evaluator: RetrievalEvaluator, notes: list[str]
    ) -> Evaluation:
        model = recognizer.model
        scores, statistics = self.score(recognizer, root)
        if self.options.rerank:
            notes = [
                *notes,
                f"These figures are transductive: {format_option('rerank', True)} used the "
                "gallery's own structure.",
            ]
        system = EvaluatedSystem.from_model(model, statistics, notes)
        find_errors = partial(
            find_retrieval_errors, scores, evaluator.relevance, self.probes, self.gallery, root
        )
        return Evaluation(
            evaluator.assess(system, scores), partial(format_matrix_csv, scores), find_errors
        )

    def _check_no_probes_in_gallery(
        self,
        images_by_path: dict[str, list[str]],
        root: Path | None,
        recognizer: Recognizer | None = None,
    ) -> list[str]:
        """Raise `LeakageError` if probes would retrieve themselves.

        Returns:
            A note on the probes that have a copy in the gallery, if they are few enough to accept.
        """
        probe_images = {image for path in self.probes.paths for image in images_by_path[path]}
        gallery_images = {image for path in self.gallery.paths for image in images_by_path[path]}
        gallery_paths_and_parents = gallery_images | {
            str(parent) for image in gallery_images for parent in PurePosixPath(image).parents
        }
        shared_paths = probe_images.union(self.probes.paths) & gallery_paths_and_parents
        if shared := sorted(shared_paths) or self._find_shared_members():
            raise self._make_leakage_error(shared)
        if not root or not (recognizer or root.is_dir()):
            return []

        images = [*probe_images, *gallery_images]
        if recognizer:
            hashes = recognizer.source.compute_content_hashes(root, images)
        else:
            hashes = [hash_image(root / image) for image in images]
        hash_by_image = dict(zip(images, hashes, strict=True))
        gallery_hashes = {hash_by_image[image] for image in gallery_images}
        duplicates = [
            path
            for path in self.probes.paths
            if any(hash_by_image[image] in gallery_hashes for image in images_by_path[path])
        ]
        if len(duplicates) > max(1, _MAX_DUPLICATED_PROBE_FRACTION * len(self.probes)):
            raise self._make_leakage_error(duplicates)
        if not duplicates:
            return []
        return [
            f"Probes with an image that the gallery repeats: {format_truncated_list(duplicates)}."
        ]

    def _find_shared_members(self) -> list[str]:
        """Return each `family/member` that is in both lists, if the paths identify members."""
        faces = FaceTable([*self.probes.paths, *self.gallery.paths])
        if not faces.dataset.certain:
            return []

        def list_members(items: RetrievalList) -> set[str]:
            records = (faces[path] for path in items.paths)
            return {f"{face.family}/{face.member}" for face in records if face.member}

        return sorted(list_members(self.probes) & list_members(self.gallery))

    def _make_leakage_error(self, names: list[str]) -> LeakageError:
        return LeakageError(
            f"{self.gallery.source} holds the probes' own faces ({format_truncated_list(names)}), "
            "which would be ranked first: remove them."
        )


def _score_image_pairs(
    recognizer: Recognizer, root: Path, paths: list[str], embeddings: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Score pairs of indices into `paths`, with the feature maps of only the images in them."""
    indices, local_rows = np.unique(rows, return_inverse=True)
    scorer = recognizer.load_scorer(root, [paths[index] for index in indices])
    return scorer.rows(embeddings[indices], local_rows.reshape(rows.shape))
