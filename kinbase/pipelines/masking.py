"""Score faces of which a part is covered, to measure what that part contributes."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kinbase.alignment.cropper import Cropper
from kinbase.constants import FACE_REGIONS
from kinbase.data.images.collection import ImageCollection
from kinbase.embedding.results import stack_embeddings
from kinbase.io.temporary_arrays import concatenate_on_disk
from kinbase.matching.scorers import Scorer
from kinbase.pipelines.recognizer import Recognizer


def mask_box(crop: np.ndarray, box: Sequence[int]) -> np.ndarray:
    """Return a copy of `crop` in which (left, top, right, bottom) has the crop's mean color."""
    left, top, right, bottom = box
    masked_crop = crop.copy()
    masked_crop[top:bottom, left:right] = crop.mean((0, 1)).round()
    return masked_crop


class CropScorer:
    """Embeds aligned crops with the model of `recognizer`, and never looks for their faces."""

    def __init__(self, recognizer: Recognizer, use_cache: bool) -> None:
        recognizer.model.require_network()
        self._settings = recognizer.source.settings
        crop_settings = replace(self._settings, aligned=True, cache=use_cache)
        self._recognizer = Recognizer.from_model(recognizer.model, crop_settings)

    def embed_crops(self, crops: Sequence[np.ndarray] | np.ndarray) -> tuple[np.ndarray, Scorer]:
        """Return the crops' embeddings, and the model's scorer for them."""
        collection = ImageCollection([*map(str, range(len(crops)))], [*crops])
        faces = self._recognizer.source.embed_all_faces(collection).faces
        return stack_embeddings(faces), self._recognizer.load_face_scorer(faces)

    def embed_masked_faces(
        self, root: Path, paths: list[str], region: str
    ) -> tuple[np.ndarray, Scorer]:
        """Like `embed_crops`, for each image's main face with one of `FACE_REGIONS` masked."""
        cropper = Cropper(self._settings)
        images = cropper.classify_images(ImageCollection.from_directory(root, paths))
        chunks = (
            np.stack([mask_box(crop, FACE_REGIONS[region]) for crop in chunk.crops])
            for chunk in cropper.crop_images(images)
        )
        crops = concatenate_on_disk(chunks, Path(tempfile.gettempdir()))
        return self.embed_crops(crops)
