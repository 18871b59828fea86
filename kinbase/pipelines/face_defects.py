"""Find the faces of which no error rate is true, so that they get no verdict and no ratio."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from kinbase.cache.key_value import KeyValueStore
from kinbase.cache.versions import ALIGNMENT_VERSION
from kinbase.calibration.likelihood_ratios import LikelihoodRatioCalibrator
from kinbase.calibration.mask_detection import MaskDetector
from kinbase.embedding.results import EmbeddedFace, FaceCropReader, stack_embeddings
from kinbase.io.hashing import compute_fingerprint

_MIN_FACE_WIDTH = 24
_MIN_SHARPNESS = 0.14
_MIN_FRONTALNESS = 0.1

type CropReader = Callable[[EmbeddedFace], np.ndarray]


def find_measured_defect(face: EmbeddedFace) -> str | None:
    """Return what the detector's measures show to be wrong with `face`, to follow "it is".

    Tiny, blurred, truncated and profile faces resemble one another more than any person.
    """
    if face.width < _MIN_FACE_WIDTH:
        return f"narrower than {_MIN_FACE_WIDTH} px"
    if face.is_truncated:
        return "cut off by the edge of the photo"
    if face.frontalness < _MIN_FRONTALNESS:
        return "in profile or partly hidden"
    if face.sharpness is not None and face.sharpness < _MIN_SHARPNESS:
        return "too blurred"
    return None


class _MaskEntry(NamedTuple):
    """The cached result of `MaskDetector.detect`."""

    is_masked: bool

    def to_bytes(self) -> bytes:
        return bytes([self.is_masked])

    @classmethod
    def from_bytes(cls, value: bytes) -> Self:
        return cls(bool(value[0]))


def _detect_masks(
    faces: Sequence[EmbeddedFace], detector: MaskDetector, use_cache: bool, read_crop: CropReader
) -> np.ndarray:
    """Return whether each face wears a mask. Only the images of uncached faces are decoded."""
    namespace = compute_fingerprint(
        "masks", ALIGNMENT_VERSION, detector.weights.tolist(), detector.threshold
    )
    cache = KeyValueStore(namespace, _MaskEntry.from_bytes, use_cache)
    keys = [
        compute_fingerprint(face.content_hash, np.asarray(face.landmarks).tolist())
        for face in faces
    ]
    entries = cache.get_many(keys)
    # In this order, the faces of one image share a decoding.
    keyed_faces = sorted(zip(keys, faces, strict=True), key=lambda item: item[1].image_name)
    new_entries = {
        key: _MaskEntry(detector.detect(read_crop(face)))
        for key, face in keyed_faces
        if key not in entries
    }
    if new_entries:
        cache.put_many(new_entries.items())
    entries |= new_entries
    return np.array([entries[key].is_masked for key in keys], bool)


def find_defects(
    faces: Sequence[EmbeddedFace],
    calibrator: LikelihoodRatioCalibrator | None,
    *,
    use_cache: bool,
    read_crop: CropReader | None = None,
) -> list[str | None]:
    """Return each face's measured defect, or that it is covered, or None.

    Args:
        faces: The faces to check.
        calibrator: Has the detectors of covered faces, if any.
        use_cache: Whether to cache the mask detector's results.
        read_crop: Returns a face's crop. The default decodes its image again.
    """
    if not faces:
        return []
    is_covered = np.zeros(len(faces), bool)
    if calibrator and calibrator.occlusion_detector:
        is_covered = calibrator.occlusion_detector.detect(stack_embeddings(faces))
    if calibrator and calibrator.mask_detector:
        read_crop = read_crop or FaceCropReader().read_crop
        is_covered |= _detect_masks(faces, calibrator.mask_detector, use_cache, read_crop)
    return [
        find_measured_defect(face) or ("covered, as by a mask or sunglasses" if covered else None)
        for face, covered in zip(faces, is_covered, strict=True)
    ]


def select_usable_faces(
    faces: Sequence[EmbeddedFace], calibrator: LikelihoodRatioCalibrator | None, *, use_cache: bool
) -> tuple[list[EmbeddedFace], list[str]]:
    """Return the faces without a defect, and a clause that describes each other face."""
    usable_faces = []
    descriptions = []
    defects = find_defects(faces, calibrator, use_cache=use_cache)
    for face, defect in zip(faces, defects, strict=True):
        if defect:
            descriptions.append(f"the face in {face.image_name} is {defect}")
        else:
            usable_faces.append(face)
    return usable_faces, descriptions
