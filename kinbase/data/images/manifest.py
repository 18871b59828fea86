"""An aligned directory's `manifest.jsonl`: a header line, then one line for each image."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypedDict

from kinbase.errors import DatasetError, NewerFormatError
from kinbase.io.atomic import write_atomic

MANIFEST_FILE_NAME = "manifest.jsonl"
MANIFEST_FORMAT = 2

# The landmarks came from the detector's first pass ("detected"), from a later pass ("retried") or
# from the user ("given"). An image without a face was "resized" whole, or "dropped".
AlignmentOutcome = Literal["detected", "retried", "given", "resized", "dropped"]

# The keys are part of the file format, and are written in this order.
_FIELD_BY_STORED_KEY = {
    "path": "path",
    "outcome": "outcome",
    "score": "score",
    "landmarks": "landmarks",
    "inputs": "input_hash",
    "crop": "crop_hash",
    "source": "source",
    "faces": "face_count",
}
# These skim a record five times as fast as parsing it. A string's own quotes are escaped.
_CROP_HASH_PATTERN = re.compile(rb'"crop":\s*(?:null|"(\w+)").*\}')
_RESIZED_OUTCOME = b'"resized"'


@dataclass(frozen=True)
class ManifestRecord:
    """How one crop was produced.

    Attributes:
        path: The crop's path, relative to the aligned directory.
        outcome: Where the landmarks came from, or what was done without them.
        score: The detector's confidence, or None if it detected no face or did not run.
        landmarks: Five (x, y) points in the upright source image, or None without a face.
        input_hash: The hash of the source image and the alignment settings.
        crop_hash: The hash of the crop's file, or None if none was written.
        source: The source image's path, or None if it equals `path`.
        face_count: The number of faces detected in the source image, if known.
    """

    path: str
    outcome: AlignmentOutcome
    score: float | None
    landmarks: list[list[float]] | None
    input_hash: str
    crop_hash: str | None
    source: str | None = None
    face_count: int | None = None

    @property
    def source_path(self) -> str:
        """The source image's relative path."""
        return self.source or self.path

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Build a record from stored keys. An unknown or missing key raises an exception."""
        return cls(**{_FIELD_BY_STORED_KEY[key]: stored[key] for key in stored})

    def to_dict(self) -> dict[str, Any]:
        """Return the record under its stored keys."""
        return {key: getattr(self, name) for key, name in _FIELD_BY_STORED_KEY.items()}


class AlignmentMethod(TypedDict):
    """How a set of faces became crops. Manifests and models store these keys."""

    detector: str | None  # its name; None if the landmarks or the crops came from elsewhere
    size: int  # the side of a crop, in pixels


@dataclass
class Manifest:
    """The content of a manifest.

    Attributes:
        records: The records, keyed by their `path`.
        is_complete: False while `align` is running, and after it was interrupted.
        copied_file_hashes: The hash of each copied `mid.csv`, keyed by its relative path.
        method: The settings of the last complete run, or None if it did not record them.
    """

    records: dict[str, ManifestRecord]
    is_complete: bool
    copied_file_hashes: dict[str, str] = field(default_factory=dict)
    method: AlignmentMethod | None = None


class CropInfo(NamedTuple):
    """The names of the crops without a detected face, and the content hashes of all crops."""

    no_face_names: frozenset[str]
    aligned_hashes: frozenset[str]


def read_manifest(directory: Path) -> Manifest | None:
    """Return the directory's manifest, or None if kinbase did not write one there.

    Raises:
        DatasetError: The manifest is damaged or truncated.
        NewerFormatError: A newer release wrote it.
    """
    stored = _read_header_and_lines(directory)
    if stored is None:
        return None
    header, lines = stored
    with _translate_parsing_errors(directory):
        records = [ManifestRecord.from_dict(json.loads(line)) for line in lines]
        record_by_path = {record.path: record for record in records}
    return Manifest(
        record_by_path, header["complete"], header.get("copies", {}), header.get("method")
    )


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Replace the directory's manifest atomically."""
    header = {
        "kinbase_aligned": MANIFEST_FORMAT,
        "complete": manifest.is_complete,
        "images": len(manifest.records),
        "copies": manifest.copied_file_hashes,
        "method": manifest.method,
    }
    record_lines = _format_records(manifest.records.values())
    write_atomic(directory / MANIFEST_FILE_NAME, f"{json.dumps(header)}\n{record_lines}")


def append_records(directory: Path, records: Iterable[ManifestRecord]) -> None:
    """Append records to the manifest of a run in progress, so that the run can resume."""
    with (directory / MANIFEST_FILE_NAME).open("a", encoding="utf-8") as file:
        file.write(_format_records(records))


def read_manifests(root: Path, names: Iterable[str]) -> Iterator[tuple[Path, Manifest]]:
    """Yield each resolved directory above the images that has a manifest. See `read_crop_info`."""
    for directory in _find_manifest_directories(root, names):
        if manifest := read_manifest(directory):
            _check_complete(directory, manifest.is_complete)
            yield directory, manifest


def read_crop_info(root: Path, names: Iterable[str] = ()) -> CropInfo:
    """Collect what the manifests record about the crops below `root`.

    Args:
        root: The manifests of this directory and of its ancestors are read. The names in the
            result are relative to it.
        names: Image paths relative to `root`. The manifests of their ancestors are read too.

    Raises:
        DatasetError: One of the directories is only partly aligned.
    """
    root = root.resolve()
    no_face_names: set[str] = set()
    aligned_hashes: set[str] = set()
    for directory in _find_manifest_directories(root, names):
        if not (stored := _read_header_and_lines(directory)):
            continue
        header, lines = stored
        _check_complete(directory, header["complete"])
        with _translate_parsing_errors(directory):
            matches: Iterable[Any] = map(_CROP_HASH_PATTERN.search, lines)  # None is a TypeError
            aligned_hashes.update(match[1].decode() for match in matches if match[1])
            records = (json.loads(line) for line in lines if _RESIZED_OUTCOME in line)
            paths = [
                directory / record["path"] for record in records if record["outcome"] == "resized"
            ]
        no_face_names.update(
            path.relative_to(root).as_posix() for path in paths if path.is_relative_to(root)
        )
    return CropInfo(frozenset(no_face_names), frozenset(aligned_hashes))


def read_no_face_names(root: Path, names: Iterable[str] = ()) -> frozenset[str]:
    """Return the crops below `root` in which `align` detected no face. See `read_crop_info`."""
    return read_crop_info(root, names).no_face_names


def _find_manifest_directories(root: Path, names: Iterable[str]) -> list[Path]:
    """Return the resolved directories above the images that have a file of the manifest's name."""
    root = root.resolve()
    subdirectories: set[str] = set()  # as strings, since there may be tens of thousands
    parents = set(names)
    while parents := {name.rpartition("/")[0] for name in parents} - {""}:
        subdirectories |= parents
    directories = [*map(str, (*root.parents, root))]
    directories += [os.path.join(root, name) for name in subdirectories]
    return [
        Path(directory)
        for directory in directories
        if os.path.isfile(os.path.join(directory, MANIFEST_FILE_NAME))
    ]


def _read_header_and_lines(directory: Path) -> tuple[dict[str, Any], list[bytes]] | None:
    """Return a manifest's header and unparsed records. See `read_manifest`."""
    path = directory / MANIFEST_FILE_NAME
    if not path.is_file():
        return None
    with path.open("rb") as file:
        header_line = file.readline()
        if not _is_kinbase_header(header_line):
            return None
        lines = file.readlines()
    with _translate_parsing_errors(directory):
        header = json.loads(header_line)
        if header["kinbase_aligned"] > MANIFEST_FORMAT:
            raise NewerFormatError(f"{directory} was written by a newer kinbase: upgrade kinbase.")
        if not header["complete"]:  # a killed run may have written only part of its last line
            lines = [line for line in lines if line.endswith(b"\n")]
        elif len(lines) < header.get("images", 1):
            raise ValueError("fewer records than the header states")
    return header, lines


@contextmanager
def _translate_parsing_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError):
        raise DatasetError(
            f"{directory / MANIFEST_FILE_NAME} is damaged or truncated: delete it and run "
            "`kinbase align --force`."
        ) from None


def _check_complete(directory: Path, is_complete: bool) -> None:
    if not is_complete:
        raise DatasetError(
            f"{directory} is only partly aligned: run the command that wrote it again."
        )


def _is_kinbase_header(line: bytes) -> bool:
    """Recognise the header, also in a file that was emptied or truncated inside its first key."""
    is_truncated_header = b'{"kinbase_aligned"'.startswith(line.strip(b" \0\r\n"))
    return is_truncated_header or b'"kinbase_aligned"' in line


def _format_records(records: Iterable[ManifestRecord]) -> str:
    return "".join(f"{json.dumps(record.to_dict())}\n" for record in records)
