"""The detector's score for the main face of each image, as a measure of its quality."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

from kinbase.alignment.cropper import Cropper
from kinbase.alignment.settings import Settings
from kinbase.cache.key_value import KeyValueStore
from kinbase.data.images.collection import ImageCollection
from kinbase.data.images.manifest import read_manifests
from kinbase.detection.results import select_main_face
from kinbase.io.hashing import compute_fingerprint
from kinbase.progress import track_progress


class _ScoreEntry(NamedTuple):
    score: float

    def to_bytes(self) -> bytes:
        return str(self.score).encode()

    @classmethod
    def from_bytes(cls, value: bytes) -> Self:
        return cls(float(value))


def find_detection_scores(root: Path, names: list[str], settings: Settings) -> dict[str, float]:
    """Return the score of each image below `root`, or 0 if it has no face.

    A crop that `align` wrote has the score from its source. The detector runs on the others.
    """
    recorded_scores = {
        directory / record.path: record.score or 0
        for directory, manifest in read_manifests(root, names)
        for record in manifest.records.values()
        if record.outcome != "given"
    }
    resolved_root = root.resolve()
    scores = {
        name: score
        for name in names
        if (score := recorded_scores.get(resolved_root / name)) is not None
    }
    if other_names := [name for name in names if name not in scores]:
        collection = ImageCollection.from_directory(root, other_names)
        scores |= zip(other_names, _run_detector(collection, settings), strict=True)
    return scores


def _run_detector(collection: ImageCollection, settings: Settings) -> list[float]:
    cropper = Cropper(replace(settings, aligned=False))
    images = cropper.classify_images(collection)
    namespace = compute_fingerprint("scores", cropper.detector_key)
    cache = KeyValueStore(namespace, _ScoreEntry.from_bytes, settings.cache)
    entries = cache.get_many([image.content_hash for image in images])
    uncached_images = [image for image in images if image.content_hash not in entries]
    with track_progress("Measuring quality", len(uncached_images)) as advance:
        for chunk in cropper.crop_images(uncached_images):
            new_entries = {}
            for image in chunk.images:
                face = select_main_face(image.faces, image.size)
                content_hash = uncached_images[image.input_index].content_hash
                new_entries[content_hash] = _ScoreEntry(float(face.score) if face else 0)
            cache.put_many(new_entries.items())
            entries |= new_entries
            advance(len(chunk.images))
    return [entries[image.content_hash].score for image in images]
