"""The images that the page may show: the crops and photos of stored faces, and no other file."""

import threading
from pathlib import Path

from kinbase.albums.crop_directories import parse_input_hash
from kinbase.albums.state import Box, StoredFace
from kinbase.data.images.manifest import MANIFEST_FILE_NAME, ManifestRecord, read_manifest
from kinbase.errors import ImageError
from kinbase.io.decoding import DecodedImage, LoadedFile, read_image_bytes
from kinbase.io.hashing import hash_bytes
from kinbase.io.images import encode_image

_MIN_PHOTO_SIDE = 1400  # the longer side is halved until it is below twice this


class CropReader:
    """Reads crops from the output directory of `group`, which a run may move at any time."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._manifest_time = 0
        self._records: dict[tuple[str, Box], ManifestRecord] = {}

    def read_crop(self, face: StoredFace) -> bytes:
        """Return the JPEG file of a face.

        Raises:
            ImageError: The crop is missing or was changed.
        """
        manifest_path = self._directory / MANIFEST_FILE_NAME
        manifest_time = manifest_path.stat().st_mtime_ns if manifest_path.is_file() else 0
        with self._lock:
            if manifest_time != self._manifest_time:
                manifest = read_manifest(self._directory)
                records = manifest.records.values() if manifest else ()
                self._records = {parse_input_hash(record): record for record in records}
                self._manifest_time = manifest_time
        record = self._records.get((face.content_hash, face.box or ()))
        if record is None:
            raise ImageError(f"{face.path} has no crop: run `kinbase group` again.")
        return _read_unchanged_file(self._directory / record.path, record.crop_hash)


def render_photo(album_directory: Path, face: StoredFace) -> bytes:
    """Return the photo of a face as an upright JPEG of screen size, with the face outlined.

    Raises:
        ImageError: The photo is missing or was changed.
    """
    from kinbase.io.opencv import cv2

    path = album_directory / face.path
    content = _read_unchanged_file(path, face.content_hash)
    image = DecodedImage(LoadedFile(path, content), _MIN_PHOTO_SIDE)
    pixels = image.get_pyramid_level(_MIN_PHOTO_SIDE).copy()
    scale = pixels.shape[1] / image.size[0]
    left, top, right, bottom = (round(edge * scale) for edge in face.box or (0, 0, *image.size))
    thickness = max(2, max(pixels.shape) // 400)
    for color, line_width in (((0, 0, 0), 2 * thickness), ((255, 214, 0), thickness)):
        cv2.rectangle(pixels, (left, top), (right, bottom), color, line_width)
    return encode_image(pixels, ".jpg")


def _read_unchanged_file(path: Path, expected_hash: str | None) -> bytes:
    """Return a file only if it has the content that `group` saw, whatever its path now leads to."""
    content = read_image_bytes(path) if path.is_file() else None
    if content is None or hash_bytes(content) != expected_hash:
        raise ImageError(f"{path} was moved or changed: run `kinbase group` again.")
    return content
