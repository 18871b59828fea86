"""Turn images into aligned crops. Only images that are not yet aligned go through the detector."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from kinbase.alignment.alignment_check import AlignmentCheck, find_aligned_hashes
from kinbase.alignment.chunked_decoding import decode_in_chunks
from kinbase.alignment.crops import extract_crop, is_blank_or_noise
from kinbase.alignment.parallel_warping import map_over_images
from kinbase.alignment.settings import Settings
from kinbase.cache.key_value import KeyValueStore
from kinbase.cache.versions import ALIGNMENT_VERSION
from kinbase.constants import ALIGNED_SHAPES, CROP_SHAPE
from kinbase.data.images.collection import ImageCollection
from kinbase.data.images.hashing import HashedImages, ImageErrorHandler, hash_images
from kinbase.errors import DownloadError, format_option
from kinbase.io.decoding import DecodedImage, ImageInput, ImageSize
from kinbase.io.hashing import compute_fingerprint
from kinbase.models.sources import resolve_model
from kinbase.progress import logger

if TYPE_CHECKING:
    from kinbase.detection.detector import Detector
    from kinbase.detection.results import DetectedFace

_CHECKPOINT_ALIGNMENT_VERSION = 1  # fixed, so that a checkpoint survives changes to detection


class InputImage(NamedTuple):
    """An image that has been hashed and classified."""

    image: ImageInput
    content_hash: str
    assume_aligned: bool  # use it without detection, provided that it has a crop's size


class CroppedImage(NamedTuple):
    """The crops of one image.

    Attributes:
        input_index: The image's index in the input.
        size: The full size of the image.
        faces: The detected faces, from left to right. Empty if detection was skipped.
        face_count: The number of faces, counting an already aligned image as one.
        crops: One crop for each of `faces` if all faces were requested. Otherwise a single crop:
            of the main face, or without one the whole image, resized.
    """

    input_index: int
    size: ImageSize
    faces: list[DetectedFace]
    face_count: int
    crops: list[np.ndarray]


@dataclass(frozen=True)
class CropChunk:
    """The crops of consecutive images.

    Attributes:
        images: The images.
        crops: All their crops in order, as an RGB uint8 array of shape (N, 112, 112, 3).
    """

    images: list[CroppedImage]
    crops: np.ndarray

    @classmethod
    def from_images(cls, images: list[CroppedImage]) -> Self:
        crops = [crop for image in images for crop in image.crops]
        return cls(images, np.stack(crops) if crops else np.empty((0, *CROP_SHAPE, 3), np.uint8))

    @property
    def indices(self) -> list[int]:
        """Each image's index in the input."""
        return [image.input_index for image in self.images]

    @property
    def face_counts(self) -> np.ndarray:
        """Each image's number of faces."""
        return np.array([image.face_count for image in self.images])


class Cropper:
    """Detects and warps faces. The detector loads on first use, and stays loaded."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._detector_source = resolve_model(settings.detector, "detector")
        self._can_check_alignment = True

    @property
    def settings(self) -> Settings:
        return self._settings

    @cached_property
    def detector(self) -> Detector:
        from kinbase.detection.loading import load_detector

        return load_detector(
            self._detector_source, self._settings.compute, self.detector_key, self._settings.cache
        )

    @cached_property
    def detector_key(self) -> str:
        """A hash of everything that decides which faces are detected. Manifests store it."""
        return self._compute_detector_key(ALIGNMENT_VERSION)

    def _compute_detector_key(self, alignment_version: int) -> str:
        return compute_fingerprint(
            alignment_version, self._detector_source.sha256, self._settings.compute.framework
        )

    def hash_images(
        self, collection: ImageCollection, on_error: ImageErrorHandler | None = None
    ) -> HashedImages:
        """Hash the images' content. Without `on_error`, an unreadable file raises."""
        return hash_images(collection, self._settings.cache, on_error)

    def classify_images(
        self, collection: ImageCollection, hashed_images: HashedImages | None = None
    ) -> list[InputImage]:
        """Decide which images are already aligned, and omit those that could not be hashed.

        Unless `settings.aligned` decides, the detector checks the 112×112 images that `align` did
        not write.

        Args:
            collection: The images.
            hashed_images: The result of `hash_images`, or None to compute it.
        """
        images, hashes = hashed_images or self.hash_images(collection)
        unchecked_images = dict(zip(hashes, images, strict=True))
        for content_hash in unchecked_images.keys() & {"", *collection.aligned_hashes}:
            del unchecked_images[content_hash]
        unaligned_hashes: set[str] = set()
        if self._settings.aligned is None and unchecked_images:
            unaligned_hashes = unchecked_images.keys() - self._find_aligned_hashes(unchecked_images)
        may_be_aligned = self._settings.aligned is not False
        return [
            InputImage(image, content_hash, may_be_aligned and content_hash not in unaligned_hashes)
            for image, content_hash in zip(images, hashes, strict=True)
            if content_hash
        ]

    def _find_aligned_hashes(self, images_by_hash: Mapping[str, ImageInput]) -> set[str]:
        namespace = compute_fingerprint("aligned", self.detector_key)
        cache = KeyValueStore(namespace, AlignmentCheck.from_bytes, self._settings.cache)
        if self._can_check_alignment:
            try:
                return find_aligned_hashes(images_by_hash, self._detect_aligned_faces, cache)
            except DownloadError:
                self._can_check_alignment = False
                logger.warning(
                    "The detector %s cannot be downloaded, so 112×112 images are taken for aligned "
                    "faces unchecked. Pass %s to check them, or %s if they are aligned.",
                    self._detector_source.name,
                    format_option("detector"),
                    format_option("aligned", True),
                )
        return set(images_by_hash)

    def _detect_aligned_faces(self, crops: Sequence[np.ndarray]) -> list[bool]:
        from kinbase.detection.redetection import detect_aligned_faces

        return detect_aligned_faces(self.detector, crops, self._settings.batch_size)

    def needs_detection(self, size: ImageSize, assume_aligned: bool) -> bool:
        """Return whether an image goes through the detector, rather than being used as it is."""
        return not (self._settings.aligned or (size in ALIGNED_SHAPES and assume_aligned))

    def get_cache_tag(self, size: ImageSize | None, assume_aligned: bool) -> str:
        """Return the part of a cache key that says how an image becomes a crop.

        Args:
            size: The image's size. None stands for any size but a crop's.
            assume_aligned: As in `InputImage`.
        """
        if self._settings.aligned:
            return "resize"
        if size not in ALIGNED_SHAPES:
            return self.detector_key
        return "none" if assume_aligned else f"again {self.detector_key}"

    def get_checkpoint_tag(self, size: ImageSize) -> str:
        """Return the counterpart of `get_cache_tag` for checkpoints, stable across releases."""
        if size == CROP_SHAPE and self._settings.aligned is not False:
            return "none"
        if self._settings.aligned:
            return "resize"
        return self._compute_detector_key(_CHECKPOINT_ALIGNMENT_VERSION)

    def detect_faces[K](
        self, images: Mapping[K, DecodedImage], thorough: bool = True
    ) -> dict[K, list[DetectedFace]]:
        """Return each image's faces under the image's key. See `find_faces` for `thorough`."""
        if not images:
            return {}
        from kinbase.detection.face_search import find_faces
        from kinbase.detection.multiscale import MultiScaleDetector

        detector = MultiScaleDetector(self.detector, self._settings.batch_size)
        return dict(zip(images, find_faces(detector, [*images.values()], thorough), strict=True))

    def crop_images(self, images: Sequence[InputImage]) -> Iterator[CropChunk]:
        """Yield exactly one crop for each image: of its main face, or else of the whole image."""
        for chunk in decode_in_chunks([input_image.image for input_image in images]):
            unaligned_images = {
                index: image
                for index, image in chunk.items()
                if self.needs_detection(image.size, images[index].assume_aligned)
            }
            crop_image = partial(self._crop_main_face, chunk, self.detect_faces(unaligned_images))
            yield CropChunk.from_images(map_over_images(crop_image, chunk))

    def crop_all_faces(
        self, images: Sequence[ImageInput], thorough: bool, on_error: ImageErrorHandler
    ) -> Iterator[CropChunk]:
        """Yield a crop of every detected face. Unreadable images go to `on_error`."""
        for chunk in decode_in_chunks(images, on_error):
            crop_image = partial(_crop_every_face, chunk, self.detect_faces(chunk, thorough))
            yield CropChunk.from_images(map_over_images(crop_image, chunk))

    def crop_collection(self, collection: ImageCollection) -> tuple[np.ndarray, np.ndarray]:
        """Return the main crops, of shape (N, 112, 112, 3), and the mask of images with no face."""
        crops = np.empty((len(collection.names), *CROP_SHAPE, 3), np.uint8)
        no_face_mask = np.array([name in collection.no_face_names for name in collection.names])
        for chunk in self.crop_images(self.classify_images(collection)):
            crops[chunk.indices] = chunk.crops
            no_face_mask[chunk.indices] |= chunk.face_counts == 0
        return crops, no_face_mask

    def _crop_main_face(
        self,
        images: Mapping[int, DecodedImage],
        faces_by_index: Mapping[int, list[DetectedFace]],
        index: int,
    ) -> CroppedImage:
        image = images[index]
        if index not in faces_by_index:
            return self._crop_aligned_image(index, image)
        from kinbase.detection.results import select_main_face

        faces = faces_by_index[index]
        main_face = select_main_face(faces, image.size)
        crop = extract_crop(image, main_face.landmarks if main_face else None)
        return CroppedImage(index, image.size, faces, len(faces), [crop])

    def _crop_aligned_image(self, index: int, image: DecodedImage) -> CroppedImage:
        crop = extract_crop(image, None)
        has_face = self._settings.aligned or not is_blank_or_noise(crop)
        return CroppedImage(index, image.size, [], int(has_face), [crop])


def _crop_every_face(
    images: Mapping[int, DecodedImage], faces_by_index: Mapping[int, list[DetectedFace]], index: int
) -> CroppedImage:
    faces = faces_by_index[index]
    crops = [extract_crop(images[index], face.landmarks) for face in faces]
    return CroppedImage(index, images[index].size, faces, len(faces), crops)
