"""SCRFD, run by ONNX Runtime and decoded by insightface."""

import math
from pathlib import Path

import numpy as np

from kinbase.detection.detector import MIN_SCORE, NMS_IOU_THRESHOLD
from kinbase.detection.results import Detections
from kinbase.errors import UnsupportedModelError
from kinbase.graph.onnx_runtime import import_onnx_runtime, open_session
from kinbase.graph.roles import make_wrong_role_error
from kinbase.progress import logger

_REFERENCE_SCORE = 0.8
_MAX_STRIDE = 32
_OUTPUT_COUNTS = (9, 15)  # scores, boxes and landmarks, at three or five pyramid levels


class ScrfdDetector:
    """A `Detector` that runs an SCRFD file with landmarks, one image at a time."""

    def __init__(self, path: Path, use_gpu: bool) -> None:
        import_onnx_runtime()  # configures it before insightface imports it
        from insightface.model_zoo.scrfd import SCRFD

        _check_output_count(path)
        # insightface's default session uses CoreML on macOS, which rejects dynamic output shapes.
        session = open_session(path, use_gpu=use_gpu)
        logger.info("Finding faces with ONNX Runtime's %s, in fp32.", session.get_providers()[0])
        self._model = SCRFD(str(path), session, static_shape_sessions=False)
        self._model.prepare(0, nms_thresh=NMS_IOU_THRESHOLD)

    def __call__(self, images: np.ndarray, min_score: float = MIN_SCORE, /) -> list[Detections]:
        self._model.det_thresh = min_score
        return [self._detect_image(image) for image in images]

    def _detect_image(self, image: np.ndarray) -> Detections:
        input_size = self._model.static_input_size or tuple(
            math.ceil(side / _MAX_STRIDE) * _MAX_STRIDE for side in image.shape[1::-1]
        )
        bgr_image = np.ascontiguousarray(image[..., ::-1])
        scored_boxes, landmarks = self._model.detect(bgr_image, input_size=input_size)
        return Detections(scored_boxes[:, :4], landmarks, scored_boxes[:, 4], _REFERENCE_SCORE)


def _check_output_count(path: Path) -> None:
    from kinbase.graph.formats.onnx_files import read_onnx_model

    output_count = len(read_onnx_model(path).graph.output)
    if output_count == 1:
        raise make_wrong_role_error(path, "embedder")
    if output_count not in _OUTPUT_COUNTS:
        raise UnsupportedModelError(
            f"{path} is not a SCRFD with landmarks, the only supported ONNX detector."
        )
