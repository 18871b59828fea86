"""Build the first revision for an output directory without a store, as 0.3.0 wrote it."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from kinbase.albums.crop_directories import parse_input_hash
from kinbase.albums.spreadsheet_cells import repair_mojibake
from kinbase.albums.state import AlbumState, StoredFace
from kinbase.data.images.manifest import ManifestRecord

_FACE_NUMBER_PATTERN = re.compile(r"_face(\d+)\.jpg$")


def build_state_from_manifest(records: Iterable[ManifestRecord]) -> AlbumState:
    """Return the faces that the last run wrote, so that `people.csv` can be merged into them.

    The manifest has each face's content hash and box, and its crop's directory names its person.
    """
    faces = {}
    for record in records:
        content_hash, box = parse_input_hash(record)
        number_match = _FACE_NUMBER_PATTERN.search(record.path)
        person = "".join(PurePosixPath(record.path).parts[1:-1])  # "" in `unassigned/`
        faces[record.source_path, content_hash, box] = StoredFace(
            path=record.source_path,
            content_hash=content_hash,
            face_number=int(number_match[1]) if number_match else 1,
            box=box,
            score=None if record.score is None else round(record.score, 4),
            person=repair_mojibake(person),
        )
    sorted_faces = [faces[key] for key in sorted(faces)]
    return AlbumState(dict(enumerate(sorted_faces, 1)), next_face_id=len(faces) + 1)
