"""Detect, warp and write the crops of an aligned directory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kinbase.alignment.aligned_directory import AlignedDirectory, round_landmarks
from kinbase.alignment.chunked_decoding import decode_in_chunks
from kinbase.alignment.cropper import Cropper
from kinbase.alignment.crops import extract_crop
from kinbase.alignment.parallel_warping import map_over_images
from kinbase.cache.versions import PIXEL_FORMAT_VERSION
from kinbase.concurrency import prefetch_map
from kinbase.constants import CROP_SIZE
from kinbase.data.images.collection import ImageCollection
from kinbase.data.images.manifest import (
    AlignmentOutcome,
    ManifestRecord,
    append_records,
)
from kinbase.detection.results import DetectedFace, select_main_face
from kinbase.io.decoding import DecodedImage, ImageInput
from kinbase.io.hashing import compute_fingerprint, hash_bytes
from kinbase.io.images import encode_image, read_verified_sizes
from kinbase.progress import track_progress

NO_FACE_OUTCOMES = ("resized", "dropped")
_JPEG_SUFFIXES = (".jpg", ".jpeg")


class _PendingCrop(NamedTuple):
    """A crop that has yet to be warped and written."""

    image: DecodedImage
    landmarks: np.ndarray | None  # None if the image has no face
    record: ManifestRecord  # still without `landmarks` and `crop_hash`


@dataclass(kw_only=True)
class CropWriter:
    """Writes the crops of one alignment run, and appends their records to the manifest.

    Attributes:
        output: The directory to write.
        cropper: Detects the faces.
        known_landmarks: The landmarks of the images that skip detection, by image name.
        all_faces: Whether to write every face of an image, rather than its main face.
        no_face_outcome: What becomes of an image without a face.
        crop_size: The side of each crop, in pixels.
        damaged_names: The unreadable images, which are skipped only with `all_faces`.
    """

    output: AlignedDirectory
    cropper: Cropper
    known_landmarks: Mapping[str, np.ndarray]
    all_faces: bool
    no_face_outcome: AlignmentOutcome
    crop_size: int = CROP_SIZE
    damaged_names: list[str] = field(default_factory=list)

    def hash_inputs(
        self, source_directory: Path, image_names: list[str]
    ) -> tuple[dict[str, ImageInput], dict[str, str]]:
        """Return the images, and the hashes of everything that decides their crops, by name."""
        paths: list[ImageInput] = [source_directory / name for name in image_names]
        collection = ImageCollection(image_names, paths, root=source_directory)
        # With `all_faces`, an unreadable file is reported when it is decoded.
        ignore_error = (lambda index, error: None) if self.all_faces else None
        images, content_hashes = self.cropper.hash_images(collection, ignore_error)
        mode = ["all faces"] if self.all_faces else []
        if self.crop_size != CROP_SIZE:
            mode.append(f"size {self.crop_size}")
        input_hashes = {}
        for name, content_hash in zip(image_names, content_hashes, strict=True):
            input_hashes[name] = compute_fingerprint(content_hash, *self._get_method(name), *mode)
        return dict(zip(image_names, images, strict=True)), input_hashes

    def _get_method(self, name: str) -> list[object]:
        """Return what, besides its content, decides the crop of the image called `name`."""
        if name not in self.known_landmarks:
            return [self.cropper.detector_key]
        landmarks = self.known_landmarks[name].tolist()
        is_jpeg = name.lower().endswith(_JPEG_SUFFIXES)
        return [landmarks] if is_jpeg else [landmarks, PIXEL_FORMAT_VERSION]

    def is_up_to_date(self, previous_records: list[ManifestRecord], input_hash: str) -> bool:
        """Return whether an image's earlier crops are complete, intact and from the same inputs."""
        records = [record for record in previous_records if record.input_hash == input_hash]
        if not records:
            return False
        if self.all_faces and len(records) < (records[0].face_count or 1):
            return False
        if records[0].outcome in NO_FACE_OUTCOMES and records[0].outcome != self.no_face_outcome:
            return False
        return all(map(self.output.has_intact_crop, records))

    def write_crops(
        self, images: Mapping[str, ImageInput], input_hashes: Mapping[str, str]
    ) -> None:
        """Detect, warp and write `images`. Both arguments are keyed by image name."""
        # Fail on an unreadable image or detector before anything is written.
        if not self.all_faces:
            read_verified_sizes([*images.values()])
        if images.keys() - self.known_landmarks.keys():
            _ = self.cropper.detector

        self.output.mark_incomplete()
        pending_chunks = self._plan_crops(images, input_hashes)
        with track_progress("Aligning", len(images)) as advance:
            for records in prefetch_map(self._write_chunk, pending_chunks):
                append_records(self.output.path, records)
                self.output.manifest.records.update({record.path: record for record in records})
                advance(len({record.source_path for record in records}))

    def _plan_crops(
        self, images: Mapping[str, ImageInput], input_hashes: Mapping[str, str]
    ) -> Iterator[list[_PendingCrop]]:
        names = [*images]

        def record_damage(index: int, error: Exception) -> None:
            self.damaged_names.append(names[index])

        for chunk in decode_in_chunks(
            [*images.values()], record_damage if self.all_faces else None
        ):
            decoded_images = {names[index]: image for index, image in chunk.items()}
            faces_by_name = self.cropper.detect_faces(
                {
                    name: image
                    for name, image in decoded_images.items()
                    if name not in self.known_landmarks
                }
            )
            pending_crops = []
            for name, image in decoded_images.items():
                record = ManifestRecord(
                    path=name,
                    outcome=self.no_face_outcome,
                    score=None,
                    landmarks=None,
                    input_hash=input_hashes[name],
                    crop_hash=None,
                )
                if name in self.known_landmarks:
                    record = replace(record, outcome="given")
                    pending_crops.append(_PendingCrop(image, self.known_landmarks[name], record))
                else:
                    pending_crops += self._plan_detected_crops(image, faces_by_name[name], record)
            yield pending_crops

    def _plan_detected_crops(
        self, image: DecodedImage, faces: list[DetectedFace], no_face_record: ManifestRecord
    ) -> list[_PendingCrop]:
        image_name = no_face_record.path

        def plan_crop(face: DetectedFace, crop_name: str) -> _PendingCrop:
            record = replace(
                no_face_record,
                path=crop_name,
                outcome="retried" if face.is_retried else "detected",
                score=round(face.score, 4),
                source=None if crop_name == image_name else image_name,
                face_count=len(faces),
            )
            return _PendingCrop(image, face.landmarks, record)

        main_face = select_main_face(faces, image.size)
        if not main_face:
            return [_PendingCrop(image, None, no_face_record)]
        if not self.all_faces:
            return [plan_crop(main_face, image_name)]
        # The name keeps the image's suffix, because `a.jpg` and `a.heic` may both exist.
        return [
            plan_crop(face, f"{image_name}_face{face_number}.jpg")
            for face_number, face in enumerate(faces, 1)
        ]

    def _write_chunk(self, pending_crops: list[_PendingCrop]) -> list[ManifestRecord]:
        crops_by_image = defaultdict(list)
        for pending_crop in pending_crops:
            crops_by_image[pending_crop.image].append(pending_crop)

        def write_image_crops(image: DecodedImage) -> list[ManifestRecord]:
            return [self._write_crop(*pending_crop) for pending_crop in crops_by_image[image]]

        images = {image: image for image in crops_by_image}
        return [*chain.from_iterable(map_over_images(write_image_crops, images))]

    def _write_crop(
        self, image: DecodedImage, landmarks: np.ndarray | None, record: ManifestRecord
    ) -> ManifestRecord:
        content = None
        if record.outcome != "dropped":
            crop = extract_crop(image, landmarks, self.crop_size)
            content = encode_image(crop, Path(record.path).suffix)
        crop_hash = hash_bytes(content) if content else None
        record = replace(record, landmarks=round_landmarks(landmarks), crop_hash=crop_hash)
        if self.output.write_crop(record.path, content):
            return record
        # The user's file has this name, and counts as a face whatever the detector found.
        return replace(record, outcome="given", score=None, landmarks=None)
