"""A loaded model together with the source of its embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from kinbase.alignment.settings import Settings
from kinbase.calibration import same_person
from kinbase.data.face_table import FaceTable
from kinbase.data.images.collection import ImageCollection
from kinbase.embedding.base import EmbeddingSource
from kinbase.embedding.feature_maps import FeatureMapSource
from kinbase.embedding.results import EmbeddedFace, FaceCropReader
from kinbase.embedding.sources import open_embedding_source
from kinbase.leakage.overlap import check_no_overlap
from kinbase.leakage.training_faces import TrainingFaces
from kinbase.matching.scorers import Scorer
from kinbase.models.loading import LoadedModel, load_model
from kinbase.models.sources import ModelLike


@dataclass(frozen=True)
class Recognizer:
    """What it takes to go from images to scores.

    Attributes:
        model: The scorer, thresholds and other stored artifacts.
        source: The embeddings of images under that model.
    """

    model: LoadedModel
    source: EmbeddingSource

    @classmethod
    def from_model(cls, model: LoadedModel, settings: Settings) -> Self:
        """Open the model's embedding source. A network loads at its first use."""
        return cls(model, open_embedding_source(model, settings))

    def load_scorer(self, root: Path, paths: list[str]) -> Scorer:
        """Return the model's scorer for the embeddings of these images, in this order."""
        scorer = self.model.scorer
        if not scorer.feature_map_blocks:
            return scorer
        collection = ImageCollection.from_directory(root, paths)
        return scorer.attach_feature_maps(self._feature_map_source.encode_images(collection))

    def load_face_scorer(self, faces: Sequence[EmbeddedFace]) -> Scorer:
        """Return the model's scorer for the embeddings of these faces, in this order."""
        scorer = self.model.scorer
        if not scorer.feature_map_blocks:
            return scorer
        crops = np.stack([*map(FaceCropReader().read_crop, faces)])
        return scorer.attach_feature_maps(self._feature_map_source.encode_crops(crops))

    @cached_property
    def _feature_map_source(self) -> FeatureMapSource:
        return FeatureMapSource(self.model, self.source.settings)

    def check_no_training_overlap(
        self,
        list_name: str,
        root: Path,
        image_paths: Sequence[str],
        families: Sequence[str | None],
        training_faces: TrainingFaces | None = None,
    ) -> list[str]:
        """Check that a list's images and people were not trained on.

        Args:
            list_name: The name of the list, for messages.
            root: The directory that `image_paths` are relative to.
            image_paths: The list's distinct images.
            families: Each image's family name, or None if that is unknown.
            training_faces: The training data to compare with. None stands for the model's.

        Returns:
            Notes on the shared images and family names that do not amount to an overlap.

        Raises:
            LeakageError: The list overlaps the training data.
        """
        # Sorted, the paths equal those that callers embed next, so the embeddings are reused.
        family_by_path = dict(zip(image_paths, families, strict=True))
        paths = sorted(image_paths)
        faces = FaceTable(paths)
        return check_no_overlap(
            self.model.training_faces if training_faces is None else training_faces,
            list_name,
            paths,
            [(family_by_path[path], faces[path].member) for path in paths],
            compute_hash_variants=lambda: self.source.compute_hash_variants(root, paths),
            compute_embeddings=lambda: self.source.prefetch_paths(root, paths).face_embeddings,
        )

    def is_same_person(self, first_embeddings: np.ndarray, second_embeddings: np.ndarray) -> bool:
        """Apply the same-person test to two sets of photos, with the model's calibration."""
        calibration = self.model.get_calibration("pairs")
        if self.model.scorer.feature_map_blocks:  # its threshold does not apply to embeddings
            calibration = None
        return same_person.is_same_person(
            first_embeddings,
            second_embeddings,
            scorer=self.model.scorer,
            calibrator=self.model.calibrator,
            calibrated_threshold=calibration.same_person_threshold if calibration else None,
        )


def open_recognizer(model: ModelLike, settings: Settings, name: str | None = None) -> Recognizer:
    """Resolve and load `model`. A `name` replaces the model's name in messages and results."""
    return Recognizer.from_model(load_model(model, settings.input_scaling, name), settings)
