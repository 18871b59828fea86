"""Recognise the training people in other photos, from two bytes a person.

A person's code holds the signs of 16 random projections of their mean embedding. That is too little
to restore the embedding, or to identify one face. The codes of several named people together show
whether a list's families are the same ones.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, Self

import numpy as np

from kinbase.matching.projection import Projection, fit_ridge_projection
from kinbase.matching.vectors import average_groups, has_face

_CODE_BITS = 16
_MIN_DIMENSIONS_PER_BIT = 4  # so that a narrow embedding gets a shorter code
_WHITENING_SHRINKAGE = 0.05
_TRANSFER_RIDGE = 0.01
# The probability that each test of same-named families refuses a list of other people.
_SIGNIFICANCE_LEVEL = 5e-4
# A family matches some training family of another name by chance with this probability. So it takes
# more than a count and a fraction of the list's families to establish that they were renamed.
_RENAMED_FAMILY_SIGNIFICANCE_LEVEL = 0.02
_TOLERATED_RENAMED_COUNT = 3
_TOLERATED_RENAMED_FRACTION = 0.15

type Person = tuple[str | None, str | None]  # the names of the family and the member, if known
type _VectorsByPerson = dict[str, dict[str, np.ndarray]]  # by family name, then by member name


@dataclass(frozen=True)
class PersonCodes:
    """The codes of the people in one training set.

    Attributes:
        projection: The map from the model's embeddings to K uncorrelated values.
        codes: By family and member name, the signs of those values as the bits of an integer.
    """

    projection: Projection
    codes: dict[str, dict[str, int]]

    @classmethod
    def from_embeddings(cls, embeddings: np.ndarray, people: Sequence[Person]) -> Self | None:
        """Encode the person in each row of `embeddings`. Return None without two named families."""
        embedding_size = embeddings.shape[1]
        bit_count = min(_CODE_BITS, max(1, embedding_size // _MIN_DIMENSIONS_PER_BIT))
        directions = np.linalg.qr(np.random.default_rng(0).normal(size=(embedding_size, bit_count)))
        random_projection = Projection(directions.Q.T, np.zeros(bit_count))
        means = _average_by_person(random_projection, embeddings, people)
        if len(means) < 2:
            return None
        vectors = np.array([mean for members in means.values() for mean in members.values()])
        center = vectors.mean(0)
        whitening = _compute_whitening(vectors - center)
        bit_values = 1 << np.arange(bit_count)
        codes = {
            family: {
                member: int((whitening @ (mean - center) > 0) @ bit_values)
                for member, mean in members.items()
            }
            for family, members in means.items()
        }
        return cls(Projection(whitening @ random_projection.matrix, -whitening @ center), codes)

    def transfer(self, embeddings: np.ndarray, new_embeddings: np.ndarray) -> Self:
        """Return the codes for a new model, given both models' embeddings of the same faces."""
        targets = self.projection(embeddings)
        return replace(
            self, projection=fit_ridge_projection(new_embeddings, targets, _TRANSFER_RIDGE)
        )

    def pad_for_ensemble(self, member_index: int, member_sizes: Sequence[int]) -> Self:
        """Return the codes for an ensemble, in which this model is the member at `member_index`."""
        # A member's part of the ensemble's unit embedding has a norm of 1 / sqrt(member count).
        matrix = self.projection.matrix * len(member_sizes) ** 0.5
        padding = (sum(member_sizes[:member_index]), sum(member_sizes[member_index + 1 :]))
        projection = Projection(np.pad(matrix, ((0, 0), padding)), self.projection.bias)
        return replace(self, projection=projection)

    def find_training_families(self, embeddings: np.ndarray, people: Sequence[Person]) -> list[str]:
        """Return the families among `people` that are training families, the most certain first.

        Args:
            embeddings: The model's embeddings, of shape (N, D), with zeros where there is no face.
            people: The person in each row.
        """
        means = _average_by_person(self.projection, embeddings, people)
        return self._find_same_named_families(means) or self._find_renamed_families(means)

    def to_dict(self) -> dict[str, Any]:
        """Return the content as JSON-serialisable values, under their stored keys."""
        arrays = {name: array.tolist() for name, array in self.projection.to_arrays().items()}
        return {**arrays, "codes": self.codes}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        """Restore the codes from the result of `to_dict`."""
        projection = Projection(np.array(content["matrix"]), np.array(content["bias"]))
        return cls(projection, content["codes"])

    @cached_property
    def _signs(self) -> _VectorsByPerson:
        """Each code's bits as -1 or 1."""
        bit_indices = np.arange(len(self.projection.bias))
        return {
            family: {member: (code >> bit_indices & 1) * 2.0 - 1 for member, code in codes.items()}
            for family, codes in self.codes.items()
        }

    @cached_property
    def _signs_by_member(self) -> dict[str, tuple[list[int], list[np.ndarray]]]:
        """For each member name, the indices of the families that have it, and its signs in each."""
        index: dict[str, tuple[list[int], list[np.ndarray]]] = defaultdict(lambda: ([], []))
        for family_index, members in enumerate(self._signs.values()):
            for member, signs in members.items():
                index[member][0].append(family_index)
                index[member][1].append(signs)
        return dict(index)

    def _find_same_named_families(self, means: _VectorsByPerson) -> list[str]:
        """Test the families that have a training family's name: each alone, and all together."""
        families = sorted(means.keys() & self.codes.keys())
        if not families:
            return []
        products = np.array(
            [_sum_outer_products(self._signs[family], means[family]) for family in families]
        )
        z_scores = _compute_z_scores(products)
        is_match = z_scores > _compute_critical_value(_SIGNIFICANCE_LEVEL / len(families))
        if _compute_z_scores(products.sum(0)) > _compute_critical_value(_SIGNIFICANCE_LEVEL):
            is_match |= z_scores > 0
        return [families[index] for index in np.argsort(-z_scores) if is_match[index]]

    def _find_renamed_families(self, means: _VectorsByPerson) -> list[str]:
        """Compare each family with every training family, pairing the members by name."""
        family_count = len(self.codes)
        bit_count = len(self.projection.bias)
        critical_value = _compute_critical_value(_RENAMED_FAMILY_SIGNIFICANCE_LEVEL / family_count)
        family_by_training_index = {}
        for family, members in means.items():
            products = np.zeros((family_count, bit_count, bit_count))
            for member in members.keys() & self._signs_by_member.keys():
                family_indices, signs = self._signs_by_member[member]
                products[family_indices] += np.multiply.outer(signs, members[member])
            z_scores = _compute_z_scores(products)
            if z_scores.max() > critical_value:
                family_by_training_index[z_scores.argmax()] = family
        tolerated_count = max(_TOLERATED_RENAMED_COUNT, _TOLERATED_RENAMED_FRACTION * len(means))
        families = list(family_by_training_index.values())
        return families if len(families) > tolerated_count else []


def _average_by_person(
    projection: Projection, embeddings: np.ndarray, people: Sequence[Person]
) -> _VectorsByPerson:
    """Average the projected faces of each person of a known family. An unknown member is ""."""
    rows_by_person = defaultdict(list)
    for row in np.flatnonzero(has_face(embeddings)).tolist():
        family, member = people[row]
        if family:
            rows_by_person[family, member or ""].append(row)
    vectors = average_groups(projection(embeddings), list(rows_by_person.values()))
    means: _VectorsByPerson = {}
    for (family, member), vector in zip(rows_by_person, vectors, strict=True):
        means.setdefault(family, {})[member] = vector
    return means


def _compute_whitening(deviations: np.ndarray) -> np.ndarray:
    """Return the symmetric matrix that decorrelates the columns of centred `deviations`."""
    variances, axes = np.linalg.eigh(deviations.T @ deviations / len(deviations))
    variances += _WHITENING_SHRINKAGE * variances.mean() + np.finfo(np.float32).eps ** 2
    return np.asarray(axes / np.sqrt(variances) @ axes.T)


def _sum_outer_products(signs: dict[str, np.ndarray], means: dict[str, np.ndarray]) -> np.ndarray:
    """Pair one family's members by name, or else its mean code with its mean vector."""
    if members := sorted(signs.keys() & means.keys()):
        return np.asarray(sum(np.outer(signs[member], means[member]) for member in members))
    return np.outer(np.mean([*signs.values()], axis=0), np.mean([*means.values()], axis=0))


def _compute_z_scores(products: np.ndarray) -> np.ndarray:
    """Return how far codes agree with vectors, given their summed outer products (..., K, K).

    The agreement is the trace. It is divided by its standard deviation under a random rotation of
    the vectors, which accounts for relatives being alike. For other people it is about N(0, 1).
    """
    deviations = np.linalg.matrix_norm(products) / np.sqrt(products.shape[-1])
    return np.asarray(np.linalg.trace(products) / np.maximum(deviations, np.finfo(float).tiny))


def _compute_critical_value(significance_level: float) -> float:
    return NormalDist().inv_cdf(1 - significance_level)
