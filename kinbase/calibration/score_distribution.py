"""The score distribution of one class of pairs, and how it narrows with more photos per person."""

from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import numpy as np

# The probabilities at which quantiles are stored. They are denser in the tails.
QUANTILE_LEVELS = np.array([NormalDist().cdf(z) for z in np.linspace(-3.75, 3.75, 151)])
# The probability mass that each quantile represents.
QUANTILE_MASSES = np.diff(np.r_[0, (QUANTILE_LEVELS[1:] + QUANTILE_LEVELS[:-1]) / 2, 1])
_Z_95 = 1.96


@dataclass(frozen=True)
class ScoreDistribution:
    """The distribution of the mean score between the photos of two people.

    The variance of a single score has three components: the two people, each person's photo, and
    the interaction of the two photos. The fractions are NaN if too few people have two photos.

    Attributes:
        quantiles: The scores at QUANTILE_LEVELS.
        photo_count: The number of photos per person at which it was measured.
        pair_count: The number of distinct pairs of people that it was measured on.
        family_count: The number of families in those pairs.
        effective_sample_size: The number of independent pairs that would be as informative.
        person_variance_fraction: The fraction of the variance that is due to the two people.
        photo_variance_fraction: The fraction that is due to one person's photo.
    """

    quantiles: np.ndarray
    photo_count: float
    pair_count: float
    family_count: float
    effective_sample_size: float
    person_variance_fraction: float = np.nan
    photo_variance_fraction: float = np.nan

    @classmethod
    def from_scores(
        cls,
        scores: np.ndarray,
        member_pairs: np.ndarray,
        family_pairs: np.ndarray,
        photo_count: int,
    ) -> Self:
        """Estimate the distribution, without its variance components.

        Args:
            scores: Array of shape (N,).
            member_pairs: The two member labels of each score, of shape (N, 2).
            family_pairs: Their family labels, of shape (N, 2).
            photo_count: The number of photos per person that each score averages.
        """
        deviations = scores - scores.mean()
        first_families, second_families = family_pairs.T
        # The scores of one family are correlated, so each family's sum is one observation.
        family_sums = np.bincount(
            np.r_[first_families, second_families],
            np.r_[deviations, deviations * (first_families != second_families)],
        )
        clustered_variance = max(np.square(family_sums).sum(), 1e-12)
        effective_sample_size = scores.var() * len(scores) ** 2 / clustered_variance
        pair_count = len(np.unique(np.sort(member_pairs, 1), axis=0))
        return cls(
            quantiles=np.quantile(scores, QUANTILE_LEVELS),
            photo_count=photo_count,
            pair_count=pair_count,
            family_count=len(np.unique(family_pairs)),
            effective_sample_size=float(np.clip(effective_sample_size, 1, pair_count)),
        )

    def add_variance_components(self, scores: np.ndarray) -> Self:
        """Return a copy with the variance fractions estimated.

        Args:
            scores: The scores between two photos of each of two people, of shape (N, 2, 2).
        """
        deviations = scores - scores.mean()
        variance = max(scores.var(), 1e-12)
        # Two scores with no photo in common covary through the people only. With one photo in
        # common, they also covary through that photo.
        no_photo_correlation = (deviations * deviations[:, ::-1, ::-1]).mean() / variance
        one_photo_products = deviations * (deviations[:, ::-1] + deviations[:, :, ::-1])
        one_photo_correlation = one_photo_products.mean() / variance / 2
        person_fraction = float(np.clip(no_photo_correlation, 0.01, 1))
        max_photo_fraction = (1 - person_fraction) / 2
        photo_fraction = np.clip(one_photo_correlation - person_fraction, 0, max_photo_fraction)
        return replace(
            self,
            person_variance_fraction=person_fraction,
            photo_variance_fraction=float(photo_fraction),
        )

    def scale_to_photo_counts(self, first_count: int, second_count: int) -> Self | None:
        """Return the distribution for these photo counts, or None if it cannot be derived."""
        if first_count == second_count == self.photo_count:
            return self
        if np.isnan(self.person_variance_fraction):
            return None
        measured_variance = self._compute_relative_variance(self.photo_count, self.photo_count)
        variance_ratio = (
            self._compute_relative_variance(first_count, second_count) / measured_variance
        )
        mean = self.quantiles @ QUANTILE_MASSES
        return replace(
            self,
            quantiles=mean + variance_ratio**0.5 * (self.quantiles - mean),
            # The error of the mean is unchanged, so it grows relative to the narrower spread.
            effective_sample_size=self.effective_sample_size * variance_ratio,
        )

    def compute_cdf(self, scores: np.ndarray | float) -> np.ndarray:
        """Return the fraction of pairs that score lower, bounded by the rule of succession."""
        min_fraction = 1 / (self.pair_count + 2)
        fractions = np.asarray(np.interp(scores, self.quantiles, QUANTILE_LEVELS))
        return fractions.clip(min_fraction, 1 - min_fraction)

    def compute_quantile(self, level: float) -> float:
        """Return the score below which the fraction `level` of pairs lie."""
        return float(np.interp(level, QUANTILE_LEVELS, self.quantiles))

    def compute_wilson_interval(self, rate: float) -> list[float]:
        """Return the 95% Wilson score interval of a rate among these pairs."""
        count = self.effective_sample_size
        center = rate * count + _Z_95**2 / 2
        half_width = _Z_95 * (rate * (1 - rate) * count + _Z_95**2 / 4) ** 0.5
        denominator = count + _Z_95**2
        return [(center - half_width) / denominator, (center + half_width) / denominator]

    def to_array(self) -> np.ndarray:
        """Return the stored form: the quantiles, then the other fields in this order."""
        return np.asarray(
            np.r_[
                self.quantiles,
                self.photo_count,
                self.pair_count,
                self.family_count,
                self.effective_sample_size,
                self.person_variance_fraction,
                self.photo_variance_fraction,
            ]
        )

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        """Restore a distribution from the result of `to_array`."""
        quantiles, other_fields = np.split(array, [len(QUANTILE_LEVELS)])
        return cls(quantiles, *other_fields.tolist())

    def _compute_relative_variance(self, first_count: float, second_count: float) -> float:
        """Return the variance of a mean score at these photo counts, relative to a single score."""
        interaction_fraction = 1 - self.person_variance_fraction - 2 * self.photo_variance_fraction
        photo_variance = self.photo_variance_fraction * (1 / first_count + 1 / second_count)
        interaction_variance = interaction_fraction / (first_count * second_count)
        return self.person_variance_fraction + (photo_variance + interaction_variance)
