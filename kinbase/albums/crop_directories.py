"""One directory of aligned crops for each person, derived from the store."""

import json
import re
import shutil
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from kinbase.albums.state import Box, StoredFace
from kinbase.alignment.aligned_directory import AlignedDirectory, round_landmarks
from kinbase.constants import CROP_SIZE
from kinbase.data.images.manifest import Manifest, ManifestRecord, append_records, write_manifest
from kinbase.embedding.results import EmbeddedFace, FaceCropReader
from kinbase.errors import OutputConflictError
from kinbase.io.hashing import compute_fingerprint, hash_bytes
from kinbase.io.images import encode_image, read_image
from kinbase.progress import track_progress

_PEOPLE_DIRECTORY = "people"
_UNASSIGNED_DIRECTORY = "unassigned"
_STAGING_DIRECTORY = ".kinbase-crops"
_MAX_NAME_LENGTH = 50  # in characters, which take up to four bytes each
_RESERVED_NAME_PATTERN = re.compile(r"con|prn|aux|nul|com\d|lpt\d|recycler|__macosx", re.IGNORECASE)


def get_person_directory(person: str) -> str:
    """Return the relative directory of a person's crops; `person` is "" for unassigned faces.

    A name that some file system would reject or misread is sanitized, and made unique by a hash.
    """
    if not person:
        return _UNASSIGNED_DIRECTORY
    directory_name = _sanitize_name(person)
    if directory_name != person or _RESERVED_NAME_PATTERN.fullmatch(directory_name):
        directory_name += f"_{compute_fingerprint(person)[:6]}"
    return f"{_PEOPLE_DIRECTORY}/{directory_name}"


def get_crop_path(face: EmbeddedFace, person: str) -> str:
    """Return the path of a face's crop, relative to the output directory."""
    return _format_crop_path(face.image_name, face.face_number, person)


def parse_input_hash(record: ManifestRecord) -> tuple[str, Box]:
    """Return the content hash of a crop's photo, and the box of its face."""
    content_hash, _, box_text = record.input_hash.partition(" ")
    is_aligned = box_text == "None"
    return content_hash, (0, 0, CROP_SIZE, CROP_SIZE) if is_aligned else tuple(json.loads(box_text))


def _format_crop_path(image_name: str, face_number: int, person: str, *hash_inputs: object) -> str:
    stem = _sanitize_name(PurePosixPath(image_name).stem)
    name_hash = compute_fingerprint(image_name, *hash_inputs)[:8]
    return f"{get_person_directory(person)}/{stem}_{name_hash}_face{face_number}.jpg"


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^\w '()&,-]", "_", _replace_unencodable(name))[:_MAX_NAME_LENGTH].strip()


def _replace_unencodable(name: str) -> str:
    """Put "?" for each character that the locale allows in no file name."""
    encoding = sys.getfilesystemencoding()
    return name.encode(encoding, "replace").decode(encoding)


def _format_input_hash(face: EmbeddedFace) -> str:
    """Return the `input_hash` of the face's manifest record."""
    return f"{face.content_hash} {face.pixel_box}"


class CropDirectories:
    """The crops in the output directory of `group`. The arguments are `AlignedDirectory`'s.

    A crop is staged in a temporary directory until its person is known; `close` removes that.
    """

    def __init__(
        self, path: Path, album_directory: Path, image_names: list[str], force: bool
    ) -> None:
        self._directory = AlignedDirectory(path, album_directory, image_names, force)
        self._path = path
        self._records = self._directory.manifest.records
        for crop_path in [*self._records]:
            if _replace_unencodable(crop_path) != crop_path:  # written under another locale
                del self._records[crop_path]
        top_directories = {crop_path.partition("/")[0] for crop_path in self._records}
        if top_directories - {_PEOPLE_DIRECTORY, _UNASSIGNED_DIRECTORY}:
            raise OutputConflictError(
                f"{path} was written by `kinbase align`: choose another directory."
            )
        self._records_by_face = {
            parse_input_hash(record): record for record in self._records.values()
        }
        self._staging_directory = path / _STAGING_DIRECTORY
        self._crop_reader = FaceCropReader()
        shutil.rmtree(self._staging_directory, ignore_errors=True)

    def close(self) -> None:
        """Remove the staged crops."""
        shutil.rmtree(self._staging_directory, ignore_errors=True)

    def get_records(self) -> Collection[ManifestRecord]:
        """Return the manifest record of each crop."""
        return self._records.values()

    def read_stored_crop(self, face: StoredFace) -> np.ndarray | None:
        """Return the crop that an earlier run wrote, or None if it was deleted or edited."""
        record = self._find_intact_record(face)
        return read_image(self._path / record.path) if record else None

    def read_new_crop(self, face: EmbeddedFace) -> np.ndarray:
        """Return the crop of a face that this run found. Its photo is decoded at most once."""
        staging_path = self._prepare_staging_path(face.content_hash, face.face_number)
        if not staging_path.exists():
            self.stage_crop(face.content_hash, face.face_number, self._crop_reader.read_crop(face))
        return read_image(staging_path)

    def stage_crop(self, content_hash: str, face_number: int, crop: np.ndarray) -> None:
        """Save a new crop, so that `write_crops` need not decode its photo again."""
        staging_path = self._prepare_staging_path(content_hash, face_number)
        staging_path.write_bytes(encode_image(crop, ".jpg"))

    def mark_incomplete(self) -> None:
        """Make readers refuse the directory until `write_crops` has finished."""
        self._directory.mark_incomplete()

    def write_crops(
        self,
        faces: Sequence[EmbeddedFace],
        people: Sequence[str],
        stale_faces: Sequence[StoredFace],
    ) -> None:
        """Put each face's crop in its person's directory, and delete all others.

        Args:
            faces: All faces of the album.
            people: The name of each face's person.
            stale_faces: The faces that are no longer found, whose crops are kept.
        """
        faces_by_path = dict(zip(map(get_crop_path, faces, people), faces, strict=True))
        outdated_faces = {
            crop_path: face
            for crop_path, face in faces_by_path.items()
            if not self._is_up_to_date(crop_path, face)
        }
        self._stage_moved_crops([*outdated_faces.values()])
        stale_records = self._locate_stale_crops(stale_faces, faces_by_path)
        moved_crops = [
            (new_record, (self._path / old_path).read_bytes())
            for old_path, new_record in stale_records
            if old_path != new_record.path
        ]
        self._delete_other_crops([*faces_by_path, *(record.path for _, record in stale_records)])
        for record, content in moved_crops:
            self._write_record(record, content)
        with track_progress("Writing crops", len(outdated_faces)) as advance:
            for crop_path, face in outdated_faces.items():
                self._write_crop(crop_path, face)
                advance(1)
        write_manifest(self._path, Manifest(dict(sorted(self._records.items())), is_complete=True))

    def _find_intact_record(self, face: StoredFace) -> ManifestRecord | None:
        record = self._records_by_face.get((face.content_hash, face.box or ()))
        return record if record and self._directory.has_intact_crop(record) else None

    def _locate_stale_crops(
        self, stale_faces: Sequence[StoredFace], current_paths: Collection[str]
    ) -> list[tuple[str, ManifestRecord]]:
        """Return the path of each stale face's crop, and its record in its person's directory."""
        used_paths = set(current_paths)
        stale_records = []
        for face in stale_faces:
            if record := self._find_intact_record(face):
                path = _format_crop_path(face.path, face.face_number, face.person)
                if path in used_paths:  # another photo has the file name now
                    path = _format_crop_path(
                        face.path, face.face_number, face.person, record.input_hash
                    )
                used_paths.add(path)
                stale_records.append((record.path, replace(record, path=path, source=face.path)))
        return stale_records

    def _prepare_staging_path(self, content_hash: str, face_number: int) -> Path:
        self._staging_directory.mkdir(exist_ok=True)
        return self._staging_directory / f"{content_hash}-{face_number}"

    def _is_up_to_date(self, crop_path: str, face: EmbeddedFace) -> bool:
        record = self._records.get(crop_path)
        return (
            record is not None
            and record.input_hash == _format_input_hash(face)
            and (self._path / crop_path).exists()
        )

    def _stage_moved_crops(self, faces: Sequence[EmbeddedFace]) -> None:
        """Copy crops aside: on a case-insensitive file system, old and new path may be one file."""
        records_by_input = {record.input_hash: record for record in self._records.values()}
        for face in faces:
            record = records_by_input.get(_format_input_hash(face))
            if record and self._directory.has_intact_crop(record):
                staging_path = self._prepare_staging_path(face.content_hash, face.face_number)
                shutil.copyfile(self._path / record.path, staging_path)

    def _delete_other_crops(self, current_paths: list[str]) -> None:
        stale_paths = self._directory.collect_stale_files(current_paths)
        self._directory.delete_unedited_files(stale_paths)
        self._directory.collect_stale_files(current_paths)  # drops the deleted files' records
        for directory in {(self._path / crop_path).parent for crop_path in stale_paths}:
            with suppress(OSError):  # it is not empty
                directory.rmdir()

    def _write_crop(self, crop_path: str, face: EmbeddedFace) -> None:
        staging_path = self._prepare_staging_path(face.content_hash, face.face_number)
        if staging_path.exists():
            content = staging_path.read_bytes()
        else:
            content = encode_image(self._crop_reader.read_crop(face), ".jpg")
        record = ManifestRecord(
            path=crop_path,
            outcome="given" if face.landmarks is None else "detected",
            score=face.score,
            landmarks=round_landmarks(face.landmarks),
            input_hash=_format_input_hash(face),
            crop_hash=hash_bytes(content),
            source=face.image_name,
        )
        self._write_record(record, content)

    def _write_record(self, record: ManifestRecord, content: bytes) -> None:
        self._directory.write_crop(record.path, content)
        append_records(self._path, [record])
        self._records[record.path] = record
