"""How alike the photos of one person are, and so how much evidence a further photo adds."""

from typing import NamedTuple, Self

import numpy as np

from kinbase.matching.labeled_embeddings import LabeledEmbeddings
from kinbase.matching.scorers.cosine import CosineScorer

# Above this cosine, two embeddings are copies of one photo under any model.
DUPLICATE_PHOTO_COSINE = 0.98
_INDEPENDENT_QUANTILE = 0.75
_NEAR_COPY_QUANTILE = 0.97
_MIN_NEAR_COPY_COSINE = 0.7
_PAIR_COUNT = 10_000


class PhotoSimilarity(NamedTuple):
    """Two quantiles of the cosines between photos of one person. The order is the stored one.

    Attributes:
        independent_cosine: Up to this, photos differ as much as those in calibration did.
        near_copy_cosine: Above this, two photos count as versions of one.
    """

    independent_cosine: float = DUPLICATE_PHOTO_COSINE
    near_copy_cosine: float = DUPLICATE_PHOTO_COSINE

    @classmethod
    def fit(cls, faces: LabeledEmbeddings) -> Self:
        """Measure the cosines on the members of `faces` that have several."""
        members = np.flatnonzero(faces.face_counts > 1)
        if not len(members):
            return cls()
        pairs = faces.sample_faces(np.resize(members, _PAIR_COUNT), 2, np.random.default_rng(0))
        cosines = CosineScorer().rows(faces.embeddings, pairs).clip(max=DUPLICATE_PHOTO_COSINE)
        independent, near_copy = np.quantile(cosines, (_INDEPENDENT_QUANTILE, _NEAR_COPY_QUANTILE))
        return cls(float(independent), max(float(near_copy), _MIN_NEAR_COPY_COSINE))

    def compute_effective_count(self, unit_vectors: np.ndarray) -> int:
        """Return the number of independent photos that these are worth, by Kish's design effect."""
        count = len(unit_vectors)
        if count == 1:
            return 1
        mean_cosine = (np.square(unit_vectors.sum(0)).sum() - count) / (count * (count - 1))
        correlation = np.interp(mean_cosine, (self.independent_cosine, 1), (0, 1))
        return round(float(count / (1 + (count - 1) * correlation)))
