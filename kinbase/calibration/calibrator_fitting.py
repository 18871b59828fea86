"""Fit a likelihood-ratio calibrator by sampling the scores of relatives and of hard negatives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from kinbase.calibration.hard_negatives import HardNegativeSampler
from kinbase.calibration.likelihood_ratios import (
    ANY_RELATION,
    MIN_FAMILIES,
    MIN_PAIRS,
    ClassDistributions,
    LikelihoodRatioCalibrator,
)
from kinbase.calibration.mask_detection import MaskDetector
from kinbase.calibration.occlusion import OcclusionDetector
from kinbase.calibration.photo_similarity import PhotoSimilarity
from kinbase.calibration.score_distribution import ScoreDistribution
from kinbase.calibration.thresholds import ThresholdCriterion
from kinbase.data.relation_types import RELATION_TYPES
from kinbase.matching.cohort import Cohort, HeldOutScorer
from kinbase.matching.crowding import CrowdingModel
from kinbase.matching.labeled_embeddings import LabeledEmbeddings
from kinbase.matching.nuisance import NuisanceProjection
from kinbase.matching.scorers.cohort_centered import CohortCenteredScorer
from kinbase.matching.scorers.compensated import Compensation

# Distributions are measured directly at these photo counts, if enough pairs of relatives have as
# many. That captures their shape, which scaling the variance does not, but is noisier on few pairs.
_MULTI_PHOTO_COUNTS = (2, 5, 10)
_MIN_MULTI_PHOTO_PAIRS = 100
_MIN_VARIANCE_COMPONENT_PAIRS = 10
_SAMPLES_PER_PAIR = 32
_MIN_SAMPLES = 4000
_MAX_SAMPLES = 100_000
# Under perturbations that it was not fitted on, the projection leaves about this fraction of the
# squared shift that it removes.
_CONDITION_WEIGHT = 0.2


class NuisanceEstimate(NamedTuple):
    """What is fitted on perturbed crops."""

    projection: NuisanceProjection
    occlusion_detector: OcclusionDetector | None = None
    mask_detector: MaskDetector | None = None


def fit_calibrator(
    labeled_embeddings: LabeledEmbeddings,
    kin_face_pairs: np.ndarray,
    kin_types: np.ndarray | None,
    *,
    photo_labels: np.ndarray,
    no_face_mask: np.ndarray,
    criterion: ThresholdCriterion,
    estimate_nuisance: Callable[[], NuisanceEstimate],
    training_centroids: np.ndarray | None,
    extend_cohort: bool,
    member_sizes: Sequence[int] = (),
) -> LikelihoodRatioCalibrator | None:
    """Measure the score distributions behind the error rates and likelihood ratios of `verify`.

    Args:
        labeled_embeddings: The N calibration faces.
        kin_face_pairs: The face indices of pairs of relatives, of shape (R, 2).
        kin_types: The relation type of each pair, or None if the types are unknown.
        photo_labels: For each face, an integer label of the photo that it was cropped from.
        no_face_mask: True for each of the N images in which no face was detected.
        criterion: How the calibrator's tests select their thresholds.
        estimate_nuisance: Fits the nuisance projection. That runs the network, so it is called
            only if there are enough relatives.
        training_centroids: The cohort centroids of the training faces, if there are any.
        extend_cohort: Whether to add centroids of the calibration faces. They are always added if
            there are no training centroids.
        member_sizes: The embedding size of each ensemble member. It is empty for a single model.

    Returns:
        The calibrator, or None if there are too few relatives in different photos.
    """
    member_pairs = labeled_embeddings.member_labels[kin_face_pairs]
    kin_pairs_by_relation = _group_member_pairs(member_pairs, kin_types)
    if not _has_enough_pairs(labeled_embeddings, kin_pairs_by_relation[ANY_RELATION], MIN_PAIRS):
        return None
    nuisance, occlusion_detector, mask_detector = estimate_nuisance()
    compensation = Compensation(nuisance, _CONDITION_WEIGHT)
    embeddings = labeled_embeddings.embeddings
    faces = replace(labeled_embeddings, embeddings=compensation.project(embeddings))

    no_centroids = faces.member_embeddings[:0]
    if training_centroids is None:
        training_centroids = no_centroids
    fixed_centroids = nuisance.project(training_centroids)
    score_centered: Callable[[np.ndarray], np.ndarray]
    if extend_cohort or not len(fixed_centroids):
        cohort = Cohort.from_embeddings(faces)
        calibration_centroids = cohort.compute_centroids()
        score_centered = HeldOutScorer(faces, cohort, fixed_centroids, member_sizes).score_pairs
    else:
        calibration_centroids = no_centroids
        training_cohort_scorer = CohortCenteredScorer(fixed_centroids, member_sizes)
        score_centered = partial(training_cohort_scorer.rows, faces.embeddings)

    cohort_scorer = CohortCenteredScorer(
        np.vstack([fixed_centroids, calibration_centroids]), member_sizes
    )
    face_vectors = faces.embeddings[~no_face_mask]
    crowding = CrowdingModel.fit(
        face_vectors,
        cohort_scorer.compute_residuals(face_vectors),
        faces.family_labels[~no_face_mask],
    )
    compensation = replace(compensation, crowding=crowding)
    bias_vectors = compensation.compute_bias_vectors(embeddings)

    def score_pairs(face_pairs: np.ndarray) -> np.ndarray:
        biases = np.einsum("nd,nd->n", *bias_vectors[face_pairs.T])
        return np.asarray(score_centered(face_pairs) - biases)

    negative_sampler = HardNegativeSampler(
        faces, cohort_scorer, kin_pairs_by_relation[ANY_RELATION]
    )
    estimator = _DistributionEstimator(
        faces, photo_labels, no_face_mask, score_pairs, negative_sampler, np.random.default_rng(0)
    )
    distributions_by_relation = {
        relation: distributions
        for relation, kin_pairs in kin_pairs_by_relation.items()
        if (distributions := estimator.estimate_distributions(relation, kin_pairs))
    }
    if ANY_RELATION not in distributions_by_relation:
        return None
    return LikelihoodRatioCalibrator(
        training_centroids=training_centroids,
        calibration_centroids=calibration_centroids,
        distributions=distributions_by_relation,
        criterion=criterion,
        compensation=compensation,
        member_sizes=member_sizes,
        occlusion_detector=occlusion_detector,
        mask_detector=mask_detector,
        photo_similarity=PhotoSimilarity.fit(faces),
    )


def _group_member_pairs(
    member_pairs: np.ndarray, types: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Return the distinct pairs by relation type, so that a pair's row count does not weight it."""
    is_two_people = member_pairs[:, 0] != member_pairs[:, 1]
    pairs_by_relation = {ANY_RELATION: np.unique(np.sort(member_pairs[is_two_people], 1), axis=0)}
    if types is not None:
        for relation in RELATION_TYPES:
            typed_pairs = member_pairs[is_two_people & (types == relation)]
            pairs_by_relation[relation] = np.unique(typed_pairs, axis=0)
    return pairs_by_relation


def _has_enough_pairs(
    faces: LabeledEmbeddings, member_pairs: np.ndarray, min_pair_count: int
) -> bool:
    pair_count = len(np.unique(member_pairs, axis=0))
    family_count = len(np.unique(faces.member_families[member_pairs[:, 0]]))
    return pair_count >= min_pair_count and family_count >= MIN_FAMILIES


@dataclass(frozen=True)
class _DistributionEstimator:
    """Estimates score distributions by Monte Carlo sampling of member pairs and their photos."""

    faces: LabeledEmbeddings
    photo_labels: np.ndarray
    no_face_mask: np.ndarray
    score_pairs: Callable[[np.ndarray], np.ndarray]  # takes face indices of shape (R, 2)
    negative_sampler: HardNegativeSampler
    rng: np.random.Generator

    def estimate_distributions(
        self, relation: str, kin_pairs: np.ndarray
    ) -> list[ClassDistributions]:
        """Return the distributions at each photo count that enough of `kin_pairs` have."""
        single_photo = self._estimate_at_photo_count(relation, kin_pairs, 1, MIN_PAIRS)
        if not single_photo:
            return []
        two_photo_scores = self._sample_two_photo_scores(relation, kin_pairs)
        if not two_photo_scores:
            return [single_photo]
        multi_photo = [
            self._estimate_at_photo_count(relation, kin_pairs, photo_count, _MIN_MULTI_PHOTO_PAIRS)
            for photo_count in _MULTI_PHOTO_COUNTS
        ]
        positive_scores, negative_scores = two_photo_scores
        return [
            ClassDistributions(
                positives.add_variance_components(positive_scores),
                negatives.add_variance_components(negative_scores),
            )
            for positives, negatives in (single_photo, *filter(None, multi_photo))
        ]

    def _estimate_at_photo_count(
        self, relation: str, kin_pairs: np.ndarray, photo_count: int, min_pair_count: int
    ) -> ClassDistributions | None:
        kin_pairs = self._filter_by_photo_count(kin_pairs, photo_count)
        if not _has_enough_pairs(self.faces, kin_pairs, min_pair_count):
            return None
        distributions = []
        for sampled_pairs in self._sample_member_pairs(relation, kin_pairs, photo_count):
            photo_scores = self._sample_photo_scores(sampled_pairs, photo_count)
            mean_scores = np.ma.masked_invalid(photo_scores).mean((1, 2))
            scored_pairs = sampled_pairs[~np.ma.getmaskarray(mean_scores)]
            if not _has_enough_pairs(self.faces, scored_pairs, min_pair_count):
                return None
            family_pairs = self.faces.member_families[scored_pairs]
            distributions.append(
                ScoreDistribution.from_scores(
                    mean_scores.compressed(), scored_pairs, family_pairs, photo_count
                )
            )
        return ClassDistributions(*distributions)

    def _sample_two_photo_scores(
        self, relation: str, kin_pairs: np.ndarray
    ) -> list[np.ndarray] | None:
        """Return finite (N, 2, 2) scores of positives and of negatives, or None if too few."""
        kin_pairs = self._filter_by_photo_count(kin_pairs, 2)
        if not _has_enough_pairs(self.faces, kin_pairs, _MIN_VARIANCE_COMPONENT_PAIRS):
            return None
        scores_by_class = []
        for sampled_pairs in self._sample_member_pairs(relation, kin_pairs, 2):
            scores = self._sample_photo_scores(sampled_pairs, 2)
            scores_by_class.append(scores[np.isfinite(scores).all((1, 2))])
        return scores_by_class if all(len(scores) for scores in scores_by_class) else None

    def _filter_by_photo_count(self, member_pairs: np.ndarray, min_count: int) -> np.ndarray:
        return member_pairs[(self.faces.face_counts[member_pairs] >= min_count).all(1)]

    def _sample_member_pairs(
        self, relation: str, kin_pairs: np.ndarray, photo_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return positive pairs, and as many negative pairs with the same two family roles."""
        sample_count = np.clip(_SAMPLES_PER_PAIR * len(kin_pairs), _MIN_SAMPLES, _MAX_SAMPLES)
        sample_count //= photo_count
        # Without a relation type there are no roles, so anyone may be on either side.
        left_members, right_members = (
            (kin_pairs, kin_pairs) if relation == ANY_RELATION else kin_pairs.T
        )
        anchors = np.resize(self.rng.permutation(np.unique(left_members)), sample_count)
        negatives = self.negative_sampler.sample(anchors, right_members, self.rng)
        positive_pairs = np.resize(self.rng.permutation(kin_pairs), (sample_count, 2))
        return positive_pairs, np.column_stack([anchors, negatives])

    def _sample_photo_scores(self, member_pairs: np.ndarray, photo_count: int) -> np.ndarray:
        """Return scores of shape (len(member_pairs), photo_count, photo_count).

        A score is NaN if an image has no face, or if both faces come from one photo.
        """
        face_indices = self.faces.sample_faces(member_pairs, photo_count, self.rng)
        left_faces = face_indices[:, 0, :, None]
        right_faces = face_indices[:, 1, None, :]
        face_pairs = np.stack(np.broadcast_arrays(left_faces, right_faces), -1)
        is_valid = self.photo_labels[left_faces] != self.photo_labels[right_faces]
        is_valid &= ~self.no_face_mask[face_pairs].any(-1)
        scores = self.score_pairs(face_pairs.reshape(-1, 2)).reshape(is_valid.shape)
        return np.where(is_valid, scores, np.nan)
