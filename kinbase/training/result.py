"""What a fitting method returns: every model between the initial and the trained one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kinbase.embedding.base import EmbeddingSource
from kinbase.graph import Graph
from kinbase.matching.scorers import Scorer
from kinbase.matching.vectors import zero_faceless_rows
from kinbase.models.metadata import EpochRecord, InterpolationWeights
from kinbase.models.precomputed import PrecomputedEmbeddings
from kinbase.models.stored_objective import StoredObjective
from kinbase.training.data.training_set import TrainingSet
from kinbase.training.pooled_features import PooledFeatures


@dataclass(frozen=True)
class LoadedFaces:
    """What reading the images has determined, and training does not change.

    Attributes:
        training_set: The training images that contain a face.
        validation_no_face_mask: True for each validation image without a face.
        pooled_features: The pooled features of both splits, if the recipe has them.
    """

    training_set: TrainingSet
    validation_no_face_mask: np.ndarray
    pooled_features: PooledFeatures | None = None

    def finalize_validation_embeddings(
        self, embeddings: np.ndarray, feature_fraction: float = 1
    ) -> np.ndarray:
        """Append the pooled features to a network's output, and zero the rows without a face.

        Args:
            embeddings: One row for each validation image.
            feature_fraction: Scales the recipe's weight of the pooled features. 0 omits them.
        """
        if features := self.pooled_features:
            embeddings = features.head.concatenate(
                embeddings, features.validation_features, feature_fraction
            )
        return zero_faceless_rows(embeddings, self.validation_no_face_mask)


class ReusableCache(NamedTuple):
    """A source whose cached embeddings `transform` maps to those of the trained model."""

    source: EmbeddingSource
    transform: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, kw_only=True)
class TrainingResult(ABC):
    """The networks on the line from the initial one, at `fraction` 0, to the trained one, at 1.

    The networks and their embeddings do not include the pooled features.

    Attributes:
        faces: The faces that were trained and validated on.
        history: The validation results before training and after each epoch.
        scorer: The scorer of the best epoch.
        objective: The objective at the best epoch, if it has weights.
    """

    faces: LoadedFaces
    history: list[EpochRecord]
    scorer: Scorer
    objective: StoredObjective | None = None

    @abstractmethod
    def build_network(self, fraction: float) -> Graph | PrecomputedEmbeddings:
        """Return the whole network at `fraction`."""

    @abstractmethod
    def embed_validation_images(self, fraction: float) -> np.ndarray:
        """Return one embedding for each validation image."""

    @abstractmethod
    def embed_training_sample(self, fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """Embed a fixed sample of each person's images.

        Returns:
            The sample's indices in `faces.training_set`, and its embeddings.
        """

    def compute_validation_maps(self, scorer: Scorer, fraction: float) -> np.ndarray:
        """Return each validation image's feature maps, if `scorer` was trained on any."""
        raise NotImplementedError

    def get_reusable_cache(self, weights: InterpolationWeights) -> ReusableCache | None:
        """Return a cache that determines the embeddings of the model at `weights`, if any."""
        return None
