"""Likelihood ratios of cohort-centred scores: relatives against similar-looking non-relatives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from kinbase.calibration.mask_detection import MaskDetector
from kinbase.calibration.occlusion import OcclusionDetector
from kinbase.calibration.photo_similarity import PhotoSimilarity
from kinbase.calibration.score_distribution import QUANTILE_MASSES, ScoreDistribution
from kinbase.calibration.thresholds import ThresholdCriterion
from kinbase.matching.crowding import CrowdingModel
from kinbase.matching.nuisance import NuisanceProjection
from kinbase.matching.scorers.compensated import CompensatedScorer, Compensation

ANY_RELATION = "any"
# Error rates are stated only if measured on this many pairs of relatives, of this many families.
MIN_PAIRS = 30
MIN_FAMILIES = 10
_NEWTON_STEP_COUNT = 25


class ClassDistributions(NamedTuple):
    """The score distributions of relatives and of hard negatives, at one photo count."""

    positives: ScoreDistribution
    negatives: ScoreDistribution


@dataclass(frozen=True)
class HypothesisTest:
    """A test of "relatives" against "unrelated", for one relation type and number of photos."""

    positives: ScoreDistribution
    negatives: ScoreDistribution
    criterion: ThresholdCriterion

    @cached_property
    def threshold(self) -> float:
        """The lowest score that is classified as kin."""
        return self.criterion.select_threshold(self)

    @property
    def false_positive_rate(self) -> float:
        """The fraction of negatives that reach the threshold."""
        return float(1 - self.negatives.compute_cdf(self.threshold))

    @property
    def false_negative_rate(self) -> float:
        """The fraction of positives that are below the threshold."""
        return float(self.positives.compute_cdf(self.threshold))

    @property
    def max_ratio(self) -> int:
        """The cap on a ratio and its inverse: N families cannot show a rate below 1 in N."""
        return int(self.positives.family_count)

    def find_threshold_at_fpr(self, fpr: float) -> float:
        """Return the threshold whose false positive rate is `fpr`."""
        return self.negatives.compute_quantile(1 - fpr)

    def find_threshold_at_tpr(self, tpr: float) -> float:
        """Return the threshold whose true positive rate is `tpr`."""
        return self.positives.compute_quantile(1 - tpr)

    def find_most_accurate_threshold(self) -> float:
        """Return the threshold that maximises Youden's J, and so the balanced accuracy."""
        scores = np.r_[self.positives.quantiles, self.negatives.quantiles]
        youden_indices = self.negatives.compute_cdf(scores) - self.positives.compute_cdf(scores)
        return float(scores[np.argmax(youden_indices)])

    def compute_likelihood_ratios(self, scores: np.ndarray | float) -> np.ndarray:
        """Return the density of each score among positives, divided by that among negatives."""
        slope, intercept = self._log_ratio_coefficients
        max_log_ratio = np.log(self.max_ratio)
        log_ratios = np.clip(slope * np.asarray(scores) + intercept, -max_log_ratio, max_log_ratio)
        return np.asarray(np.exp(log_ratios))

    @cached_property
    def _log_ratio_coefficients(self) -> tuple[float, float]:
        """The slope and intercept of a logistic regression on both distributions (Platt scaling).

        Newton's method is written out, because importing scikit-learn takes longer than `verify`.
        """
        scores = np.r_[self.positives.quantiles, self.negatives.quantiles]
        mean = scores.mean()
        std = max(scores.std(), 1e-9)
        inputs = np.column_stack([(scores - mean) / std, np.ones(len(scores))])
        # Label smoothing keeps the slope finite when the classes are separable.
        smoothing = 1 / (self.positives.pair_count + 2)
        targets = np.repeat([1 - smoothing, smoothing], len(QUANTILE_MASSES))
        masses = np.tile(QUANTILE_MASSES, 2)
        weights = np.zeros(2)
        for _ in range(_NEWTON_STEP_COUNT):
            probabilities = (1 + np.tanh(inputs @ weights / 2)) / 2
            curvatures = masses * probabilities * (1 - probabilities)
            hessian = inputs.T * curvatures @ inputs + 1e-9 * np.eye(2)
            gradient = inputs.T @ (masses * (targets - probabilities))
            weights += np.linalg.solve(hessian, gradient)
        slope = weights[0] / std
        return float(slope), float(weights[1] - slope * mean)


@dataclass(frozen=True)
class LikelihoodRatioCalibrator:
    """A cohort, and the score distributions that were measured with it in calibration.

    Attributes:
        training_centroids: The cohort centroids of the training faces, of shape (K, D).
        calibration_centroids: Those of the calibration faces, after the nuisance projection.
            Either array may have no rows.
        distributions: For ANY_RELATION and for each relation type with enough pairs, the
            distributions in ascending order of photo count.
        criterion: How each test selects its threshold.
        compensation: What the scorer discounts.
        member_sizes: The embedding size of each ensemble member. It is empty for a single model.
        occlusion_detector: Finds covered faces by their embeddings, if the model has a network.
        mask_detector: Finds masked faces by their pixels, if the model has a network.
        photo_similarity: How alike one person's photos were. It is None in a calibration by
            release 0.3.0.
    """

    training_centroids: np.ndarray
    calibration_centroids: np.ndarray
    distributions: Mapping[str, Sequence[ClassDistributions]]
    criterion: ThresholdCriterion
    compensation: Compensation
    member_sizes: Sequence[int] = ()
    occlusion_detector: OcclusionDetector | None = None
    mask_detector: MaskDetector | None = None
    photo_similarity: PhotoSimilarity | None = None

    @property
    def is_outdated(self) -> bool:
        """Whether release 0.3.0 fitted it, so that its rates fail on other kinds of photo."""
        return self.photo_similarity is None

    @cached_property
    def scorer(self) -> CompensatedScorer:
        """The scorer whose scores the distributions describe."""
        training_centroids = self.compensation.nuisance.project(self.training_centroids)
        centroids = np.vstack([training_centroids, self.calibration_centroids])
        return CompensatedScorer(centroids, self.member_sizes, self.compensation)

    def build_test(
        self, relation: str = "", photo_counts: tuple[int, int] = (1, 1)
    ) -> HypothesisTest | None:
        """Return the test for a relation type ("" for any) and each person's number of photos.

        Returns:
            None if the calibration had too few such pairs, or too few photos of them.
        """
        applicable_distributions = [
            distributions
            for distributions in self.distributions.get(relation or ANY_RELATION, ())
            if distributions.positives.photo_count <= min(photo_counts)
        ]
        if not applicable_distributions:
            return None
        closest_distributions = applicable_distributions[-1]
        positives = closest_distributions.positives.scale_to_photo_counts(*photo_counts)
        negatives = closest_distributions.negatives.scale_to_photo_counts(*photo_counts)
        if positives is None or negatives is None:
            return None
        return HypothesisTest(positives, negatives, self.criterion)

    def build_closest_test(
        self, relation: str = "", photo_counts: tuple[int, int] = (1, 1)
    ) -> HypothesisTest:
        """Like `build_test`, but fall back to any relation, to one photo, and then to both."""
        return (
            self.build_test(relation, photo_counts)
            or self.build_test("", photo_counts)
            or self.build_test(relation, (1, 1))
            or HypothesisTest(*self.distributions[ANY_RELATION][0], self.criterion)
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays under their stored keys."""
        compensation = self.compensation
        groups = {
            "centres": {
                "training": self.training_centroids,
                "calibration": self.calibration_centroids,
            },
            "scores": {
                relation: np.array([[item.to_array() for item in pair] for pair in distributions])
                for relation, distributions in self.distributions.items()
            },
            "nuisance": compensation.nuisance.to_arrays(),
            "conditions": {"weight": np.array([compensation.condition_weight])},
        }
        if compensation.crowding:
            groups["crowding"] = compensation.crowding.to_arrays()
        if self.occlusion_detector:
            groups["occlusion"] = self.occlusion_detector.to_arrays()
        if self.mask_detector:
            groups["masks"] = self.mask_detector.to_arrays()
        if self.photo_similarity:
            groups["photos"] = {"cosines": np.array(self.photo_similarity)}
        return {
            f"{group_name}/{key}": array
            for group_name, arrays in groups.items()
            for key, array in arrays.items()
        }

    @classmethod
    def from_arrays(
        cls,
        arrays: Mapping[str, np.ndarray],
        criterion: ThresholdCriterion,
        member_sizes: Sequence[int],
    ) -> Self:
        """Restore a calibrator from the result of `to_arrays` and from the model's metadata."""
        groups: dict[str, dict[str, np.ndarray]] = {}
        for stored_key, array in arrays.items():
            group_name, _, key = stored_key.partition("/")
            groups.setdefault(group_name, {})[key] = array
        distributions = {
            relation: [
                ClassDistributions(*map(ScoreDistribution.from_array, class_arrays))
                for class_arrays in array
            ]
            for relation, array in groups["scores"].items()
        }
        training_centroids = arrays["centres/training"]
        if "nuisance" in groups:
            compensation = Compensation(
                NuisanceProjection.from_arrays(groups["nuisance"]),
                arrays["conditions/weight"].item(),
                CrowdingModel.from_arrays(groups["crowding"]) if "crowding" in groups else None,
            )
        else:  # release 0.3.0 stored only an orthogonal projection
            basis = arrays.get("ignored", training_centroids[:0])
            compensation = Compensation(NuisanceProjection.from_basis(basis))
        occlusion_arrays = groups.get("occlusion")
        return cls(
            training_centroids=training_centroids,
            calibration_centroids=arrays["centres/calibration"],
            distributions=distributions,
            criterion=criterion,
            compensation=compensation,
            member_sizes=member_sizes,
            occlusion_detector=(
                OcclusionDetector.from_arrays(occlusion_arrays) if occlusion_arrays else None
            ),
            mask_detector=MaskDetector.from_arrays(groups["masks"]) if "masks" in groups else None,
            photo_similarity=(
                PhotoSimilarity(*arrays["photos/cosines"].tolist()) if "photos" in groups else None
            ),
        )


def compute_posterior(likelihood_ratio: float, prior: float) -> float:
    """Return the probability of kinship by Bayes' rule, given its `prior` probability."""
    return likelihood_ratio * prior / (likelihood_ratio * prior + 1 - prior)


def compute_cllr_costs(ratios: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each likelihood ratio's cost in bits. Cllr is the mean of the two class means."""
    return np.asarray(np.log2(1 + np.where(labels == 1, 1 / ratios, ratios)))
