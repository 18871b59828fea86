"""Load the detector that suits a model source's file format, and that passes the output check."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, Self

from kinbase.backends.compute import ComputeConfig
from kinbase.cache.key_value import KeyValueStore
from kinbase.detection.detector import Detector
from kinbase.detection.mtcnn import MtcnnDetector
from kinbase.detection.output_check import locates_reference_face, responds_to_reference_face
from kinbase.detection.retinaface import RetinaFaceDetector, list_variants
from kinbase.detection.scrfd import ScrfdDetector
from kinbase.errors import UnsupportedModelError, format_option
from kinbase.io.hashing import compute_fingerprint
from kinbase.models.registry import MTCNN_FILE_NAMES
from kinbase.models.sources import ModelSource
from kinbase.progress import logger


class _PassedCheck(NamedTuple):
    """The cached result of the output check."""

    variant_name: str

    def to_bytes(self) -> bytes:
        return self.variant_name.encode()

    @classmethod
    def from_bytes(cls, value: bytes) -> Self:
        return cls(value.decode())


def load_detector(
    source: ModelSource, compute: ComputeConfig, cache_key: str = "", use_cache: bool = False
) -> Detector:
    """Load the first variant of the detector that locates the reference face.

    Weights that do not respond to that face, such as random ones, cannot be checked. They are
    loaded as the most common variant, with a warning.

    Args:
        source: The detector's weights.
        compute: The engine and device. The precision is always fp32, because half precision
            moves landmarks by a large fraction of a pixel.
        cache_key: The key under which the compiled network is cached, or "" to not cache it.
        use_cache: Whether to also cache the result of the check under `cache_key`.

    Raises:
        UnsupportedModelError: The detector finds the face, but with wrong landmarks.
    """
    loaders = get_variant_loaders(source, compute, cache_key)
    store = KeyValueStore(
        compute_fingerprint("detector checks"), _PassedCheck.from_bytes, use_cache
    )
    passed_check = store.get_many([cache_key]).get(cache_key)
    if passed_check and passed_check.variant_name in loaders:
        return loaders[passed_check.variant_name]()
    for variant_name, load_variant in loaders.items():
        if locates_reference_face(load_variant()):
            store.put_many([(cache_key, _PassedCheck(variant_name))])
            return load_variant()

    detectors = [load_variant() for load_variant in loaders.values()]
    if any(map(responds_to_reference_face, detectors)):
        raise UnsupportedModelError(
            f"The detector {source.files[0]} gives wrong landmarks for a test face, so it was "
            f"trained with unknown anchors or outputs: choose another {format_option('detector')}."
        )
    logger.warning(
        "The detector %s does not tell a test face from noise, so its crops may not be faces.",
        source.files[0],
    )
    return detectors[0]


def get_variant_loaders(
    source: ModelSource, compute: ComputeConfig, cache_key: str = ""
) -> dict[str, Callable[[], Detector]]:
    """Return a memoized loader of each unchecked variant, by name, the most common one first.

    An ONNX file is SCRFD, MTCNN is known by its file names, and any other source is RetinaFace.
    The arguments are those of `load_detector`.
    """
    path = source.files[0]
    if path.suffix.lower() == ".onnx":
        return {"SCRFD": cache(partial(ScrfdDetector, path, use_gpu=compute.device != "cpu"))}
    if compute.engine == "mxnet" and not source.is_mxnet:
        compute = replace(compute, engine="auto")
    compute = replace(compute, precision="fp32")
    logger.info("Finding faces with %s.", compute.resolve_auto_settings())
    if path.name in MTCNN_FILE_NAMES:
        return {"MTCNN": cache(partial(MtcnnDetector, source, compute))}
    return {
        variant.name: cache(partial(RetinaFaceDetector, source, variant, compute, cache_key))
        for variant in list_variants(source)
    }
