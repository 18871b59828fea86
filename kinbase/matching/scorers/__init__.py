"""Scorers turn embeddings into scores from -1 to 1, which are higher for likelier kin."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Self

import numpy as np

from kinbase.constants import MAX_ROWS
from kinbase.errors import LimitExceededError, PluginError
from kinbase.matching.vectors import (
    NO_FACE_SCORE,
    average_groups,
    drop_faceless_indices,
    has_face,
    split_into_chunks,
    unit,
)
from kinbase.plugins import EXTENSIONS_VARIABLE, find_subclasses, import_object

_VALUES_PER_CHUNK = 1 << 16  # few enough to stay in the CPU cache
# The relation types of a triplet's father-child pair and mother-child pair.
_TRIPLET_PAIR_TYPES = {"fmd": ("fd", "md"), "fms": ("fs", "ms")}
# The built-in scorers that need PyTorch, and so are imported only when a model names them.
_DEFERRED_SCORERS = {"objective": "kinbase.training.objective_scorer:ObjectiveScorer"}


class Scorer(ABC):
    """The base class of scorers.

    A subclass defines `name` and `pairs`. One with weights also defines `fit`, `arrays` and `load`.
    An embedding of zeros stands for an image without a face, whose rows get the lowest score.

    Attributes:
        name: The name in model.json. The scorer's arrays are stored as NAME.safetensors.
        by_relation: Whether a row's relation type affects its score.
        linear: Whether the mean score of several faces equals the score of their mean features.
            If so, people are compared without scoring every combination of their faces.
        feature_map_blocks: The block index of each feature map that the scorer reads, by name.
        shortlist_size: If not 0, a search ranks by cosine, and `pairs` re-ranks this many entries
            for each probe.
    """

    name: ClassVar[str]
    by_relation: ClassVar[bool] = False
    linear: ClassVar[bool] = False
    feature_map_blocks: Mapping[str, int] = {}
    shortlist_size: int = 0

    @classmethod
    def fit(cls, embeddings: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> "Scorer":
        """Fit a scorer on the list that `calibrate` is given.

        Args:
            embeddings: Array of shape (N, D).
            rows: Indices into `embeddings`, of shape (R, 2) for pairs or (R, 3) for triplets.
            labels: Array of shape (R,), 1 for kin and 0 for non-kin.
        """
        return cls()

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the named arrays from which `load` restores this scorer."""
        return {}

    @classmethod
    def load(cls, arrays: Mapping[str, np.ndarray]) -> "Scorer":
        """Restore a scorer from the result of `arrays`."""
        return cls()

    def attach_feature_maps(self, feature_maps: np.ndarray) -> Self:
        """Return a scorer of the N faces whose maps these are. It takes their N embeddings.

        Args:
            feature_maps: Each face's `feature_map_blocks`, flattened and joined, of shape (N, M).
        """
        return self

    def select_faces(self, indices: np.ndarray) -> Self:
        """Return a scorer of the faces at `indices` in the attached feature maps, if any."""
        return self

    def features(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the input of `pairs`, `triplets` and `search`, which is computed once per face."""
        return unit(embeddings)

    @abstractmethod
    def pairs(self, left: np.ndarray, right: np.ndarray, relation: str) -> np.ndarray:
        """Score each row of `left` against the same row of `right`.

        Args:
            left: Features of shape (R, F).
            right: Features of shape (R, F).
            relation: The relation type of all rows, such as "fs", or "" if it is unknown.
        """

    def triplets(
        self, father: np.ndarray, mother: np.ndarray, child: np.ndarray, relation: str
    ) -> np.ndarray:
        """Score each child against both parents. The arguments are as in `pairs`."""
        father_relation, mother_relation = _TRIPLET_PAIR_TYPES.get(relation, ("", ""))
        father_scores = self.pairs(father, child, father_relation)
        mother_scores = self.pairs(mother, child, mother_relation)
        return (father_scores + mother_scores) / 2

    def search(self, probes: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        """Return the (P, G) scores of probe features (P, F) against gallery features (G, F)."""
        return np.stack(
            [self.pairs(np.broadcast_to(probe, gallery.shape), gallery, "") for probe in probes]
        )

    def rows(
        self, embeddings: np.ndarray, rows: np.ndarray, types: np.ndarray | None = None
    ) -> np.ndarray:
        """Score pairs or triplets of faces.

        Args:
            embeddings: Array of shape (N, D).
            rows: Indices into `embeddings`, of shape (R, 2) or (R, 3).
            types: Each row's relation type, or None if the types are unknown.
        """
        scores = self._score_feature_rows(self.features(embeddings), rows, types)
        return np.where(has_face(embeddings)[rows].all(1), scores, NO_FACE_SCORE)

    def rows_of_people(
        self,
        embeddings: np.ndarray,
        people: Sequence[Sequence[int]],
        rows: np.ndarray,
        types: np.ndarray | None = None,
    ) -> np.ndarray:
        """Score pairs or triplets of people, as the mean over all combinations of their faces.

        Args:
            embeddings: Array of shape (N, D).
            people: Each person's indices into `embeddings`.
            rows: Indices into `people`, of shape (R, 2) or (R, 3).
            types: Each row's relation type, or None if the types are unknown.

        Raises:
            LimitExceededError: The scorer is not linear, and there are too many combinations.
        """
        people, person_has_face = drop_faceless_indices(embeddings, people)
        scores = self._score_person_rows(self.features(embeddings), people, rows, types)
        return np.where(person_has_face[rows].all(1), scores, NO_FACE_SCORE)

    def two_people(self, first: np.ndarray, second: np.ndarray, relation: str = "") -> float:
        """Return the mean score over all pairs of an embedding in `first` and one in `second`."""
        embeddings = np.vstack([first, second])
        people = [range(len(first)), range(len(first), len(embeddings))]
        scores = self.rows_of_people(embeddings, people, np.array([[0, 1]]), np.array([relation]))
        return float(scores[0])

    def _score_person_rows(
        self,
        features: np.ndarray,
        people: Sequence[Sequence[int]],
        rows: np.ndarray,
        types: np.ndarray | None,
    ) -> np.ndarray:
        face_counts = np.array([*map(len, people)])
        if face_counts.max() == 1:  # which saves a copy of the features
            face_indices = np.array([face_index for [face_index] in people])
            return self._score_feature_rows(features, face_indices[rows], types)
        combination_counts = face_counts[rows].prod(1)
        if self.linear or combination_counts.max() == 1:
            return self._score_feature_rows(average_groups(features, people), rows, types)
        if combination_counts.sum() > MAX_ROWS:
            raise LimitExceededError(
                f"The listed members expand to {combination_counts.sum():,} comparisons of "
                f"images; up to {MAX_ROWS:,} are supported."
            )
        face_rows = [
            combination
            for row in rows
            for combination in itertools.product(*(people[person] for person in row))
        ]
        row_indices = np.repeat(np.arange(len(rows)), combination_counts)
        face_row_types = None if types is None else types[row_indices]
        scores = self._score_feature_rows(features, np.array(face_rows), face_row_types)
        return np.bincount(row_indices, scores) / combination_counts

    def _score_feature_rows(
        self, features: np.ndarray, rows: np.ndarray, types: np.ndarray | None
    ) -> np.ndarray:
        if types is None or not self.by_relation:
            types = np.full(len(rows), "")
        is_pair_list = rows.shape[1] == 2
        score_chunk: Callable[..., np.ndarray] = self.pairs if is_pair_list else self.triplets
        scores = np.empty(len(rows))
        chunk_size = max(1, _VALUES_PER_CHUNK // features.shape[1])
        for relation in np.unique(types).tolist():
            for row_indices in split_into_chunks(np.flatnonzero(types == relation), chunk_size):
                scores[row_indices] = score_chunk(*features[rows[row_indices].T], relation)
        return scores


def find_scorer_class(name: str) -> type[Scorer]:
    """Return the built-in or user-defined scorer class that has this `name`.

    Raises:
        PluginError: No imported scorer has that name.
    """
    if name in _DEFERRED_SCORERS:
        import_object(_DEFERRED_SCORERS[name])
    scorer_classes: dict[str, type[Scorer]] = find_subclasses(Scorer)
    if name not in scorer_classes:
        raise PluginError(
            f"The scorer {name} is not one of {', '.join(scorer_classes)}: add the module that "
            f"defines it to {EXTENSIONS_VARIABLE}."
        )
    return scorer_classes[name]
