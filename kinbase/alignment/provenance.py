"""Describe how a model's training or calibration faces were aligned."""

from collections.abc import Sequence
from pathlib import Path

from kinbase.alignment.cropper import Cropper
from kinbase.constants import CROP_SIZE
from kinbase.data.images.collection import ImageCollection
from kinbase.data.images.manifest import AlignmentMethod, read_manifest
from kinbase.io.decoding import read_header_size

_SAMPLE_SIZE = 16


def describe_alignment(root: Path, paths: Sequence[str], cropper: Cropper) -> list[AlignmentMethod]:
    """Return each distinct method by which evenly spaced images among `paths` become crops.

    Args:
        root: The directory that `paths` are relative to.
        paths: The images.
        cropper: Aligns those that are not crops yet.
    """
    images = cropper.classify_images(ImageCollection.from_directory(root, [*paths]))
    manifests = map(read_manifest, (root.resolve(), *root.resolve().parents))
    recorded = next((manifest.method for manifest in manifests if manifest), None)
    methods: list[AlignmentMethod] = []
    for image, _, assume_aligned in images[:: 1 + len(images) // _SAMPLE_SIZE]:
        size = read_header_size(image)
        if cropper.needs_detection(size, assume_aligned):
            method = AlignmentMethod(detector=Path(cropper.settings.detector).name, size=CROP_SIZE)
        else:
            method = recorded or AlignmentMethod(detector=None, size=max(size))
        if method not in methods:
            methods.append(method)
    return methods
