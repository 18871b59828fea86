"""Inference with OpenVINO on a CPU: fused layers, one stream per core, and no PyTorch import."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, override

import numpy as np

from kinbase.backends.compute import ComputeConfig
from kinbase.backends.openvino_runtime import cpu_supports_bf16, get_core, import_openvino
from kinbase.backends.runner import GraphProvider, Runner
from kinbase.backends.winograd import cpu_prefers_winograd
from kinbase.cache.blobs import BlobStore
from kinbase.cache.directories import get_home_directory
from kinbase.concurrency import get_worker_count
from kinbase.constants import CROP_SIZE
from kinbase.errors import FileAccessError, UnsupportedModelError, format_option
from kinbase.graph import Graph
from kinbase.graph.batch_norm import optimize_for_inference
from kinbase.graph.preprocessing import Preprocessing
from kinbase.graph.verification import GraphFunction, verify_graph
from kinbase.io.hashing import compute_fingerprint

_PIXELS_PER_REQUEST = 8 * CROP_SIZE * CROP_SIZE
_PIXELS_PER_FLOAT32_REQUEST = 2 * CROP_SIZE * CROP_SIZE  # so that feature maps stay in the cache
# Each request transforms Winograd's filters again, so it is larger. Fewer streams limit the memory.
_PIXELS_PER_WINOGRAD_REQUEST = 22 * CROP_SIZE * CROP_SIZE
_MAX_WINOGRAD_STREAM_COUNT = 4
_WINOGRAD_KEY = "uses_winograd"  # in a cached network's metadata
_MIN_CACHED_BYTES = 1 << 20  # of one compiled network
_MAX_CACHE_BYTES = 2 << 30  # of all compiled networks


class _CompiledNetwork(NamedTuple):
    model: Any  # an `openvino.CompiledModel`
    preprocessing: Preprocessing
    uses_winograd: bool
    shared_memory: np.ndarray | None = None  # the cached blob, which must outlive `model`


class OpenVinoRunner(Runner):
    """Splits each batch into requests that run concurrently, on all cores."""

    batch_size = 256

    def __init__(self, provider: GraphProvider, compute: ComputeConfig) -> None:
        with _translate_openvino_errors():
            self._network = _load_or_compile(provider, compute.precision)
            self._queue = import_openvino().AsyncInferQueue(self._network.model)
        self._queue.set_callback(_copy_outputs)
        self.preprocessing = self._network.preprocessing
        self._pixels_per_request = _PIXELS_PER_REQUEST
        if self._network.uses_winograd:
            self._pixels_per_request = _PIXELS_PER_WINOGRAD_REQUEST
        elif compute.precision == "fp32" and provider.fixed_input_size:
            self._pixels_per_request = _PIXELS_PER_FLOAT32_REQUEST

    @override
    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        chunks = np.array_split(images, self._choose_request_count(images))
        chunk_outputs: list[list[np.ndarray]] = [[] for _ in chunks]
        with _translate_openvino_errors():
            for chunk, outputs in zip(chunks, chunk_outputs, strict=True):
                pixels = np.ascontiguousarray(chunk.transpose(0, 3, 1, 2), np.float32)
                self._queue.start_async(self.preprocessing.normalize_pixels(pixels), outputs)
            self._queue.wait_all()
        return [np.concatenate(arrays) for arrays in zip(*chunk_outputs, strict=True)]

    def _choose_request_count(self, images: np.ndarray) -> int:
        """Return a multiple of the number of streams, so that all have equal work."""
        stream_count = len(self._queue)
        min_request_count = math.ceil(images[..., 0].size / self._pixels_per_request)
        requests_per_stream = math.ceil(min_request_count / stream_count)
        return min(len(images), requests_per_stream * stream_count)


def _copy_outputs(request: Any, outputs: list[np.ndarray]) -> None:
    outputs.extend(tensor.data.astype(np.float32) for tensor in request.output_tensors)


@contextmanager
def _translate_openvino_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = next(line for line in reversed(str(error).splitlines()) if line.strip())
        raise UnsupportedModelError(
            f"The model cannot run on OpenVINO ({reason[:200]}): "
            f"try {format_option('engine', 'torch')}."
        ) from error


def _load_or_compile(provider: GraphProvider, precision: str) -> _CompiledNetwork:
    """Use the cache if possible: a compiled network loads several times as fast as its source."""
    config: dict[str, object] = {
        "PERFORMANCE_HINT": "THROUGHPUT",
        "INFERENCE_PRECISION_HINT": (
            "bf16" if precision != "fp32" and cpu_supports_bf16() else "f32"
        ),
        # Pinned threads of concurrent kinbase processes would share the same cores.
        "ENABLE_CPU_PINNING": False,
    }
    allows_winograd = precision == "fp32" and provider.fixed_input_size and cpu_prefers_winograd()
    if not provider.cache_key:
        return _compile_network(provider, config, allows_winograd)
    store = BlobStore(get_home_directory() / "models" / "compiled", ".blob")
    key = _compute_cache_key(provider, config | {_WINOGRAD_KEY: allows_winograd})
    network = _load_cached_network(store, key, config)
    if network is None:
        network = _compile_network(provider, config, allows_winograd)
        _save_network(store, key, network)
    return network


def _compile_network(
    provider: GraphProvider, config: dict[str, object], allows_winograd: bool
) -> _CompiledNetwork:
    """Compile and verify the provider's graph, so that only verified networks are cached."""
    graph, preprocessing = provider.load()
    height = preprocessing.height if provider.fixed_input_size else "height"
    width = preprocessing.width if provider.fixed_input_size else "width"
    model, uses_winograd = _compile_graph(graph, height, width, config, allows_winograd)
    float32_config = config | {"INFERENCE_PRECISION_HINT": "f32"}

    def compile_in_float32(imported: Graph, height: int, width: int) -> GraphFunction:
        checked = model
        if config != float32_config or not imported.shares_content(graph):
            checked, _ = _compile_graph(imported, height, width, float32_config, allows_winograd)
        request = checked.create_infer_request()
        return lambda images: list(request.infer(images).to_tuple())

    verify_graph(graph, "OpenVINO", import_openvino().get_version(), compile_in_float32)
    return _CompiledNetwork(model, preprocessing, uses_winograd)


def _compile_graph(
    graph: Graph,
    height: int | str,
    width: int | str,
    config: dict[str, object],
    allows_winograd: bool,
) -> tuple[Any, bool]:
    """Return an `openvino.CompiledModel`, and whether it uses Winograd's convolution."""
    from kinbase.backends.openvino_winograd import rewrite_convolutions
    from kinbase.graph.formats.onnx_export import serialize_for_inference

    graph = optimize_for_inference(graph)
    rewritten = rewrite_convolutions(graph, int(height), int(width)) if allows_winograd else graph
    uses_winograd = rewritten is not graph
    model = get_core().read_model(serialize_for_inference(rewritten, height, width))
    del graph, rewritten  # their weights are copies, and compilation makes another
    config = _configure_streams(config, uses_winograd)
    return get_core().compile_model(model, "CPU", config), uses_winograd


def _configure_streams(config: dict[str, object], uses_winograd: bool) -> dict[str, object]:
    if not uses_winograd:
        return config
    return config | {"NUM_STREAMS": min(get_worker_count(), _MAX_WINOGRAD_STREAM_COUNT)}


def _compute_cache_key(provider: GraphProvider, config: dict[str, object]) -> str:
    version = import_openvino().get_version()
    cpu_name = get_core().get_property("CPU", "FULL_DEVICE_NAME")
    cpu_features = get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return compute_fingerprint(provider.cache_key, config, (version, cpu_name), cpu_features)


def _load_cached_network(
    store: BlobStore, key: str, config: dict[str, object]
) -> _CompiledNetwork | None:
    blob = store.load(key)
    if blob is None:
        return None
    tensor = import_openvino().Tensor(blob.array, shared_memory=True)
    fields = {name: array.tolist() for name, array in blob.metadata.items()}
    uses_winograd = fields.pop(_WINOGRAD_KEY)
    try:
        model = get_core().import_model(tensor, "CPU", _configure_streams(config, uses_winograd))
    except RuntimeError:
        return None
    return _CompiledNetwork(model, Preprocessing.from_dict(fields), uses_winograd, blob.array)


def _save_network(store: BlobStore, key: str, network: _CompiledNetwork) -> None:
    content = np.frombuffer(network.model.export_model().getbuffer(), np.uint8)
    if len(content) > _MIN_CACHED_BYTES and store.reserve(len(content), _MAX_CACHE_BYTES):
        metadata = {**network.preprocessing.to_dict(), _WINOGRAD_KEY: network.uses_winograd}
        with suppress(FileAccessError):
            store.save(key, [content], metadata)
