"""Scores by relation type, from Dahan and Keller's trained cascades in tabulated form.

A cascade applies one function of two scalars to each coordinate of two embeddings and averages the
results, so a lookup table of that function can replace it.
"""

from collections.abc import Mapping
from typing import override

import numpy as np

from kinbase.data.relation_types import GRANDPARENT_TYPES, PARENT_TYPES, SIBLING_TYPES
from kinbase.errors import ArgumentError
from kinbase.matching.scorers import Scorer
from kinbase.matching.scorers.cosine import CosineScorer

CASCADE_RELATIONS = (*SIBLING_TYPES, *PARENT_TYPES)  # the types that have a cascade, in table order
SYMMETRIC_RELATIONS = ("bb", "ss", "fs", "md")
# A coordinate is scaled to a variance of about 1, weighted, and clipped to this magnitude.
COORDINATE_BOUND = 5.0

type _CascadeInput = tuple[str, np.ndarray, np.ndarray]  # a relation type, then both sides


class FusionScorer(Scorer):
    """Scores 2 P(kin) - 1, from the mean logit of the cascades that apply to a row's type.

    Args:
        arrays: `weights` and `tables`. Earlier releases also stored the tabulated layers here.

    Attributes:
        weights: The weight of each coordinate, of shape (relation, side, D).
        tables: Logits of shape (relation, left, right), on a uniform grid from
            -COORDINATE_BOUND to COORDINATE_BOUND.
    """

    name = "fusion"
    by_relation = True

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = dict(arrays)
        self.weights = arrays["weights"]
        self.tables = arrays["tables"]

    @classmethod
    @override
    def fit(cls, embeddings: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> Scorer:
        raise ArgumentError(
            "The scorer fusion cannot be fitted on a list: run `kinbase finetune --recipe unified`."
        )

    @override
    def arrays(self) -> dict[str, np.ndarray]:
        return self._arrays

    @classmethod
    @override
    def load(cls, arrays: Mapping[str, np.ndarray]) -> Scorer:
        return cls(arrays)

    @override
    def pairs(self, left: np.ndarray, right: np.ndarray, relation: str) -> np.ndarray:
        # The official lists put the parent first, but siblings in any order.
        if relation in ("fd", "ms"):
            return self._fuse_cascades([(relation, left, right)])
        cascades: tuple[str, ...]
        if relation in CASCADE_RELATIONS:
            cascades = (relation,)
        elif relation in GRANDPARENT_TYPES:
            # The official grandparent types have wrong genders, so they cannot select one cascade.
            cascades = PARENT_TYPES
        else:
            cascades = CASCADE_RELATIONS
        both_orders = ((left, right), (right, left))
        return self._fuse_cascades(
            [(cascade, *sides) for cascade in cascades for sides in both_orders]
        )

    @override
    def triplets(
        self, father: np.ndarray, mother: np.ndarray, child: np.ndarray, relation: str
    ) -> np.ndarray:
        child_letters = {"fmd": "d", "fms": "s"}.get(relation, "ds")
        return self._fuse_cascades(
            [
                (parent_letter + child_letter, parent, child)
                for parent_letter, parent in (("f", father), ("m", mother))
                for child_letter in child_letters
            ]
        )

    @override
    def search(self, probes: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        """Return cosines: the paper defines no search, and a search has no relation types."""
        return CosineScorer().search(probes, gallery)

    def compute_logits(
        self, relation_index: int, left: np.ndarray, right: np.ndarray
    ) -> np.ndarray:
        """Evaluate one cascade by bilinear interpolation in its table.

        Args:
            relation_index: An index into CASCADE_RELATIONS.
            left: Unit embeddings of shape (R, D).
            right: Unit embeddings of shape (R, D).
        """
        grid_size = self.tables.shape[-1]
        left_weights, right_weights = self.weights[relation_index]
        left_cells, left_fractions = _locate_on_grid(left, left_weights, grid_size)
        right_cells, right_fractions = _locate_on_grid(right, right_weights, grid_size)
        flat_table = self.tables[relation_index].ravel()
        corner_indices = left_cells * grid_size + right_cells
        lower, lower_next, upper, upper_next = (
            flat_table[offset:].take(corner_indices) for offset in (0, 1, grid_size, grid_size + 1)
        )
        lower += (lower_next - lower) * right_fractions
        upper += (upper_next - upper) * right_fractions
        return np.asarray((lower + (upper - lower) * left_fractions).mean(1))

    def _fuse_cascades(self, inputs: list[_CascadeInput]) -> np.ndarray:
        logits = [
            self.compute_logits(CASCADE_RELATIONS.index(relation), left, right)
            for relation, left, right in inputs
        ]
        return np.asarray(np.tanh(np.mean(logits, axis=0, dtype=float) / 2))


def _locate_on_grid(
    unit_embeddings: np.ndarray, weights: np.ndarray, grid_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each weighted coordinate's grid cell, and its fractional offset in that cell."""
    scale = len(weights) ** 0.5 * (grid_size - 1) / (2 * COORDINATE_BOUND)
    coordinates = unit_embeddings * (weights * scale)
    coordinates = (coordinates + (grid_size - 1) / 2).clip(0, grid_size - 1.001)
    cells = coordinates.astype(np.int32)
    return cells, coordinates - cells.astype(np.float32)
