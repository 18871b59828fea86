"""RetinaFace, in the output layouts of its PyTorch and MXNet releases."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from kinbase.backends.compute import ComputeConfig
from kinbase.backends.runner import GraphProvider, open_runner, run_in_batches
from kinbase.detection.detector import MIN_SCORE, NMS_IOU_THRESHOLD
from kinbase.detection.results import Detections
from kinbase.errors import UnsupportedModelError
from kinbase.graph import Graph
from kinbase.graph.preprocessing import RAW_PIXELS, Preprocessing
from kinbase.io.hashing import compute_fingerprint
from kinbase.io.opencv import cv2
from kinbase.models.registry import MTCNN_FILE_NAMES
from kinbase.models.sources import ModelSource


@dataclass(frozen=True)
class _OutputLayout:
    """How to decode the three maps (class, box, landmarks) of each feature pyramid level.

    Attributes:
        levels: Each level's stride, and the sizes of the two square anchors in each of its cells.
        get_first_center: Maps a stride to the center of the first cell's anchors.
        center_variance: The factor on predicted box and landmark offsets.
        size_variance: The factor on predicted log sizes.
        get_face_probability: Maps the four class channels to a probability for each anchor.
    """

    levels: tuple[tuple[int, tuple[int, int]], ...]
    get_first_center: Callable[[int], float]
    center_variance: float
    size_variance: float
    get_face_probability: Callable[[np.ndarray], np.ndarray]


def _apply_two_class_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the second class's probability for each consecutive pair of logits."""
    return np.asarray((1 + np.tanh((logits[..., 1::2] - logits[..., ::2]) / 2)) / 2)


_PYTORCH_LAYOUT = _OutputLayout(
    levels=((8, (16, 32)), (16, (64, 128)), (32, (256, 512))),
    get_first_center=lambda stride: stride / 2,
    center_variance=0.1,
    size_variance=0.2,
    get_face_probability=_apply_two_class_softmax,
)
_MXNET_LAYOUT = _OutputLayout(
    levels=((32, (512, 256)), (16, (128, 64)), (8, (32, 16))),
    get_first_center=lambda stride: 7.5,
    center_variance=1.0,
    size_variance=1.0,
    get_face_probability=lambda probabilities: probabilities[..., 2:],
)


@dataclass(frozen=True)
class RetinaFaceVariant:
    """What a publisher's code decides, and its weights file does not record.

    Attributes:
        name: The publisher's repository.
        layout: The anchors, and how to decode the outputs.
        uses_plain_relu: Whether ReLU replaces each of the architecture's leaky ReLUs.
    """

    name: str
    layout: _OutputLayout
    uses_plain_relu: bool = False


_MXNET_VARIANTS = (RetinaFaceVariant("insightface", _MXNET_LAYOUT),)
_PYTORCH_VARIANTS = (
    RetinaFaceVariant("Pytorch_Retinaface", _PYTORCH_LAYOUT),
    RetinaFaceVariant(
        "Face-Detector-1MB-with-landmark",
        replace(_PYTORCH_LAYOUT, levels=((8, (10, 20)), (16, (32, 64)), (32, (128, 256)))),
        uses_plain_relu=True,
    ),
)


def list_variants(source: ModelSource) -> tuple[RetinaFaceVariant, ...]:
    """Return the variants that share the file format of `source`, the most common one first."""
    return _MXNET_VARIANTS if source.is_mxnet else _PYTORCH_VARIANTS


class RetinaFaceDetector:
    """A `Detector` that runs a PyTorch state dict or an MXNet checkpoint on any backend."""

    def __init__(
        self,
        source: ModelSource,
        variant: RetinaFaceVariant,
        compute: ComputeConfig,
        cache_key: str = "",
    ) -> None:
        provider = GraphProvider(
            lambda: _read_graph(source, variant),
            cache_key and compute_fingerprint(cache_key, variant.name),
            fixed_input_size=False,
        )
        self._runner = open_runner(provider, compute)
        self._layout = variant.layout

    def __call__(self, images: np.ndarray, min_score: float = MIN_SCORE, /) -> list[Detections]:
        outputs = run_in_batches(self._runner, images, len(images))
        return _decode_outputs(outputs, self._layout, min_score)


def _read_graph(source: ModelSource, variant: RetinaFaceVariant) -> tuple[Graph, Preprocessing]:
    from kinbase.graph.formats.mxnet_import import read_mxnet_checkpoint
    from kinbase.graph.formats.state_dicts import read_state_dict

    path = source.files[0]
    if not source.is_mxnet:
        graph, architecture = read_state_dict(path, "detector")
        if len(graph.output_names) != 3 * len(variant.layout.levels):
            raise UnsupportedModelError(
                f"{path} is one stage of MTCNN: pass a directory with "
                f"{', '.join(MTCNN_FILE_NAMES)}."
            )
        if variant.uses_plain_relu:
            graph.nodes = [
                replace(node, op_type="Relu", attributes={})
                if node.op_type == "LeakyRelu"
                else node
                for node in graph.nodes
            ]
        return graph, architecture.input_scaling or RAW_PIXELS
    graph = read_mxnet_checkpoint(path, source.files[1], "detector")
    if len(graph.output_names) != 3 * len(_MXNET_LAYOUT.levels):
        raise UnsupportedModelError(f"{path} is not a three-level RetinaFace with landmarks.")
    return graph, RAW_PIXELS


@functools.lru_cache(maxsize=16)
def _generate_anchors(
    layout: _OutputLayout, map_shapes: tuple[tuple[int, ...], ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the anchors' centers (A, 2) and sizes (A, 1), in the order of the flattened maps."""
    centers = []
    sizes = []
    for (stride, anchor_sizes), map_shape in zip(layout.levels, map_shapes, strict=True):
        cells = np.indices(map_shape).reshape(2, -1)[::-1].T
        centers.append(np.repeat(cells * stride + layout.get_first_center(stride), 2, axis=0))
        sizes.append(np.tile(anchor_sizes, len(cells)))
    return np.concatenate(centers), np.concatenate(sizes)[:, None]


def _decode_outputs(
    outputs: list[np.ndarray], layout: _OutputLayout, min_score: float
) -> list[Detections]:
    """Decode a batch's NCHW maps, and apply non-maximum suppression to each image."""
    image_count = len(outputs[0])
    maps = [output.transpose(0, 2, 3, 1) for output in outputs]
    class_maps = maps[::3]
    all_centers, all_sizes = _generate_anchors(
        layout, tuple(level.shape[1:3] for level in class_maps)
    )
    all_scores = np.hstack(
        [layout.get_face_probability(level).reshape(image_count, -1) for level in class_maps]
    )
    all_box_offsets = np.hstack([level.reshape(image_count, -1, 4) for level in maps[1::3]])
    all_landmark_offsets = np.hstack([level.reshape(image_count, -1, 5, 2) for level in maps[2::3]])

    image_indices, anchor_indices = np.nonzero(all_scores >= min_score)
    scores = all_scores[image_indices, anchor_indices]
    box_offsets = all_box_offsets[image_indices, anchor_indices]
    landmark_offsets = all_landmark_offsets[image_indices, anchor_indices]
    centers = all_centers[anchor_indices]
    sizes = all_sizes[anchor_indices]

    box_sizes = sizes * np.exp(box_offsets[:, 2:] * layout.size_variance)
    top_lefts = centers + box_offsets[:, :2] * layout.center_variance * sizes - box_sizes / 2
    landmarks = centers[:, None] + landmark_offsets * layout.center_variance * sizes[:, None]
    xywh_boxes = np.hstack([top_lefts, box_sizes])
    boxes = np.hstack([top_lefts, top_lefts + box_sizes])

    detections = []
    image_boundaries = np.searchsorted(image_indices, np.arange(image_count + 1))
    for start, stop in itertools.pairwise(image_boundaries):
        nms_indices = cv2.dnn.NMSBoxes(
            xywh_boxes[start:stop].tolist(), scores[start:stop].tolist(), 0, NMS_IOU_THRESHOLD
        )
        rows = start + np.array(nms_indices, int)
        detections.append(Detections(boxes[rows], landmarks[rows], scores[rows]))
    return detections
