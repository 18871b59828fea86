"""The stored form of an aligned directory's manifest."""

from dataclasses import replace
from pathlib import Path

import pytest

from kinbase.data.images.manifest import (
    Manifest,
    ManifestRecord,
    read_crop_info,
    read_manifest,
    write_manifest,
)
from kinbase.errors import DatasetError

STORED_TEXT = (
    '{"kinbase_aligned": 2, "complete": true, "images": 1, "copies": {"F1/mid.csv": "c0"}}\n'
    '{"path": "a.jpg", "outcome": "detected", "score": 0.5, "landmarks": [[1.0, 2.0]], '
    '"inputs": "a0", "crop": "b0", "source": "a.heic", "faces": 3}\n'
)
RECORD = ManifestRecord(
    path="a.jpg",
    outcome="detected",
    score=0.5,
    landmarks=[[1.0, 2.0]],
    input_hash="a0",
    crop_hash="b0",
    source="a.heic",
    face_count=3,
)
MANIFEST = Manifest({"a.jpg": RECORD}, is_complete=True, copied_file_hashes={"F1/mid.csv": "c0"})


def test_manifest_is_written_with_the_stored_keys():
    write_manifest(Path(), MANIFEST)
    assert Path("manifest.jsonl").read_text() == STORED_TEXT.replace("}}", '}, "method": null}')


def test_manifest_is_read_from_the_stored_keys():
    Path("manifest.jsonl").write_text(STORED_TEXT)
    assert read_manifest(Path()) == MANIFEST


def test_crop_info_is_not_confused_by_keys_in_file_names():
    records = [
        replace(RECORD, path='"crop": "ff", "resized".jpg', source="resized"),
        replace(RECORD, path="b.jpg", outcome="resized", crop_hash="b1"),
        replace(RECORD, path="c.jpg", outcome="dropped", crop_hash=None),
    ]
    Path("x/y").mkdir(parents=True)
    write_manifest(Path("x/y"), Manifest({record.path: record for record in records}, True))
    assert read_crop_info(Path(), ["x/y/z/d.jpg"]) == ({"x/y/b.jpg"}, {"b0", "b1"})


@pytest.mark.parametrize("missing_length", [3, 40, 120])
def test_crop_info_of_truncated_manifest_is_refused(missing_length):
    Path("manifest.jsonl").write_text(STORED_TEXT[:-missing_length])
    with pytest.raises(DatasetError, match="damaged or truncated"):
        read_crop_info(Path())
