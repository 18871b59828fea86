"""Face embeddings with their family and member labels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kinbase.matching.vectors import average_by_label, unit


@dataclass(frozen=True)
class LabeledEmbeddings:
    """The embeddings of N faces of M family members.

    Attributes:
        embeddings: Array of shape (N, D).
        family_labels: Each face's family, numbered from 0.
        member_labels: Each face's member, numbered from 0 across all families.
    """

    embeddings: np.ndarray
    family_labels: np.ndarray
    member_labels: np.ndarray

    @cached_property
    def member_embeddings(self) -> np.ndarray:
        """The mean of each member's L2-normalised embeddings, of shape (M, D)."""
        return average_by_label(unit(self.embeddings.astype(np.float32)), self.member_labels)

    @cached_property
    def member_families(self) -> np.ndarray:
        """Each member's family label."""
        first_face_indices = np.unique(self.member_labels, return_index=True)[1]
        return np.asarray(self.family_labels[first_face_indices])

    @cached_property
    def face_counts(self) -> np.ndarray:
        """The number of faces of each member."""
        return np.bincount(self.member_labels)

    def sample_faces(self, members: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample `count` faces of each member. A face repeats only if its member has fewer.

        Returns:
            Face indices of shape (*members.shape, count).
        """
        random_keys = rng.random(len(self.member_labels))
        faces_by_member = np.lexsort((random_keys, self.member_labels))
        face_counts = self.face_counts[members][..., None]
        starts = (self.face_counts.cumsum() - self.face_counts)[members][..., None]
        offsets = (rng.integers(face_counts) + np.arange(count)) % face_counts
        return np.asarray(faces_by_member[starts + offsets])
