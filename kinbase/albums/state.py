"""The faces of an album at one revision, with each face's person and notes."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from kinbase.data.columns import normalize_path

PERSON_COLUMN = "person"
GENERATED_NAME_PATTERN = re.compile(r"person-(\d{1,9})")

type Box = tuple[int, ...]


@dataclass(frozen=True)
class StoredFace:
    """One face of one photo.

    Attributes:
        path: The photo, relative to the album.
        content_hash: The hash of the photo's content, or "" for a row that the user added.
        face_number: The face's position in the photo, counted from 1.
        box: (left, top, right, bottom), or None if an added row has none.
        score: The detector's score, or None for an aligned crop.
        person: The person's name, or "" if the face is unassigned.
        notes: The non-empty cells of the user's columns, by column.
        is_stale: Whether the last run did not find the face.
    """

    path: str
    content_hash: str
    face_number: int
    box: Box | None
    score: float | None = None
    person: str = ""
    notes: Mapping[str, str] = field(default_factory=dict)
    is_stale: bool = False

    def get_cell(self, column: str) -> str:
        """Return the text of `PERSON_COLUMN` or of a note column."""
        return self.person if column == PERSON_COLUMN else self.notes.get(column, "")

    def replace_cell(self, column: str, text: str) -> Self:
        """Return a copy with `text` in `PERSON_COLUMN` or in a note column."""
        if column == PERSON_COLUMN:
            return replace(self, person=text)
        notes = {**self.notes, column: text}
        return replace(self, notes={name: note for name, note in notes.items() if note})


@dataclass(frozen=True)
class AlbumState:
    """Everything that the store holds for one revision.

    Attributes:
        faces: The faces by ID. An ID stays with its face when the photo is moved or edited.
        note_columns: The headers of the user's columns. A repeated header has one trailing NUL
            for each earlier occurrence.
        next_face_id: The lowest ID that no revision has used.
    """

    faces: Mapping[int, StoredFace] = field(default_factory=dict)
    note_columns: tuple[str, ...] = ()
    next_face_id: int = 1


class XmpRecord(NamedTuple):
    """The `name` that an XMP packet last gave a face, and a `digest` of all its named regions."""

    name: str
    digest: str


type XmpRecords = dict[int, dict[str, XmpRecord]]  # by face ID, and then by the kind of packet


def normalize_person_name(text: str) -> str:
    """Return a name in NFC, trimmed, and with one space for each run of white space."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def generate_person_names(used_names: Iterable[str]) -> Iterator[str]:
    """Yield `person-NNNN`, numbered from after the highest such name in `used_names`."""
    matches = (GENERATED_NAME_PATTERN.fullmatch(name.lower()) for name in used_names)
    last_number = max((int(match[1]) for match in matches if match), default=0)
    return (f"person-{number:04}" for number in itertools.count(last_number + 1))


def replace_undecodable_bytes(image_name: str) -> str:
    """Return a file name as it is written to the table, with "?" for each byte that is not text."""
    return image_name.encode(errors="replace").decode().replace("\N{REPLACEMENT CHARACTER}", "?")


def normalize_image_name(image_name: str) -> str:
    """Return a file name as it is after being written to the table and read back."""
    text = unicodedata.normalize("NFC", replace_undecodable_bytes(image_name))
    return normalize_path(text.strip() or ".")


def compute_iou(first: Box, second: Box) -> float:
    """Return the intersection over union of two boxes."""
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    intersection = max(0, width) * max(0, height)
    area_sum = sum((right - left) * (bottom - top) for left, top, right, bottom in (first, second))
    return intersection / max(1, area_sum - intersection)
