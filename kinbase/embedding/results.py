"""The results of embedding: one row for each image, or one object for each face."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kinbase.alignment.crops import extract_crop
from kinbase.constants import CROP_SIZE
from kinbase.io.decoding import DecodedImage, ImageInput
from kinbase.matching.vectors import zero_faceless_rows

# A face is truncated below the first, or if it is below the second and any part is invisible.
_MIN_VISIBLE_FRACTION = 0.8
_MIN_PARTIAL_FACE_FRONTALNESS = 0.3


@dataclass(frozen=True)
class ImageEmbeddings:
    """The embedding of each image's main face.

    Attributes:
        paths: The images' names.
        embeddings: Unnormalized, of shape (N, D).
        no_face_mask: True where no face was found and the whole image was embedded.
        ignored_face_count: The number of detected faces other than the main ones.
    """

    paths: list[str]
    embeddings: np.ndarray
    no_face_mask: np.ndarray
    ignored_face_count: int = 0

    @property
    def face_embeddings(self) -> np.ndarray:
        """`embeddings`, with zeros for the images that have no face."""
        return zero_faceless_rows(self.embeddings, self.no_face_mask)


@dataclass(frozen=True)
class EmbeddedFace:
    """One face of one image. The fields after `embedding` keep their defaults for an aligned crop.

    Attributes:
        image_name: The image's name in its collection.
        image: The image's file or pixels.
        content_hash: The hash of the image's content.
        face_number: The face's position in the image, counted from 1, left to right.
        embedding: Unnormalized, of shape (D,).
        box: (left, top, right, bottom), in pixels.
        landmarks: Five (x, y), in pixels.
        score: The detector's score.
        sharpness: The result of `compute_sharpness` for the face's crop.
        visible_fraction: The fraction of the face that lies inside the image.
        frontalness: From 0 to 1, as in `DetectedFace`.
    """

    image_name: str
    image: ImageInput
    content_hash: str
    face_number: int
    embedding: np.ndarray
    box: np.ndarray | None = None
    landmarks: np.ndarray | None = None
    score: float | None = None
    sharpness: float | None = None
    visible_fraction: float = 1
    frontalness: float = 1

    @property
    def pixel_box(self) -> list[int] | None:
        """`box`, rounded to whole pixels."""
        return None if self.box is None else [round(edge) for edge in self.box.tolist()]

    @property
    def pixel_box_or_full_crop(self) -> list[int]:
        """`pixel_box`, or for an aligned crop the box of the whole crop."""
        return self.pixel_box or [0, 0, CROP_SIZE, CROP_SIZE]

    @property
    def width(self) -> float:
        """The box's shorter side, which is the face's width in any rotation of the image."""
        return CROP_SIZE if self.box is None else float((self.box[2:] - self.box[:2]).min())

    @property
    def is_truncated(self) -> bool:
        """Whether the image's border cuts off too much of the face."""
        return self.visible_fraction < _MIN_VISIBLE_FRACTION or (
            self.visible_fraction < 1 and self.frontalness < _MIN_PARTIAL_FACE_FRONTALNESS
        )


class CollectionFaces(NamedTuple):
    """Every face in a collection of images.

    Attributes:
        faces_by_image: The faces of each image that has any.
        no_face_names: The images without a face.
        damaged_names: The unreadable images.
    """

    faces_by_image: list[list[EmbeddedFace]]
    no_face_names: list[str]
    damaged_names: list[str]

    @property
    def faces(self) -> list[EmbeddedFace]:
        """All faces, in the order of their images."""
        return [face for faces in self.faces_by_image for face in faces]


def stack_embeddings(faces: Sequence[EmbeddedFace]) -> np.ndarray:
    """Return the faces' embeddings as an array of shape (N, D)."""
    return np.stack([face.embedding for face in faces])


class FaceCropReader:
    """Recreates faces' crops from their images. Consecutive faces of one file share a decoding."""

    def __init__(self) -> None:
        self._decode_file = lru_cache(maxsize=1)(DecodedImage)

    def read_crop(self, face: EmbeddedFace) -> np.ndarray:
        """Return the face's aligned 112×112 crop."""
        from kinbase.detection.geometry import resize_image

        if isinstance(face.image, np.ndarray):
            image = DecodedImage(face.image)
        else:
            image = self._decode_file(face.image, 2 * CROP_SIZE)
        if face.landmarks is None:
            return resize_image(image.get_pixels())
        return extract_crop(image, face.landmarks)
