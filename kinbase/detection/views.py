"""Run a detector on resized copies of images, in batches or in tiles."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from kinbase.detection.detector import MIN_SCORE, Detector
from kinbase.detection.geometry import resize_image
from kinbase.detection.results import Detections
from kinbase.io.decoding import ImageSize
from kinbase.io.opencv import cv2

_MAX_BATCH_PIXELS = 3_200_000
_MIN_BILINEAR_SIDE = 640
_MAX_UNTILED_SIDE = 2048
_TILE_SIZE = 1024
_TILE_MARGIN = 64


@dataclass(frozen=True)
class View:
    """A resized and padded copy of an image, as the detector's input.

    Attributes:
        pixels: RGB uint8 array of shape (H, W, 3), including the padding.
        image_size: The size of the original image.
        padding: The width of the black border, in pixels of the view.
    """

    pixels: np.ndarray
    image_size: ImageSize
    padding: int = 0

    @classmethod
    def from_pixels(
        cls, pixels: np.ndarray, image_size: ImageSize, long_side: int, padding_fraction: float = 0
    ) -> Self:
        """Resize `pixels` to `long_side`, and pad each edge by `padding_fraction` of that side."""
        width, height = (max(1, round(side * long_side / max(image_size))) for side in image_size)
        if long_side >= _MIN_BILINEAR_SIDE and pixels.shape[1] < 1.5 * width:
            # Bilinear interpolation is faster, and does not alias at so slight a reduction.
            pixels = cv2.resize(pixels, (width, height))
        pixels = resize_image(pixels, width, height)
        padding = round(long_side * padding_fraction)
        if padding:
            pixels = cv2.copyMakeBorder(
                pixels, padding, padding, padding, padding, cv2.BORDER_CONSTANT
            )
        return cls(pixels, image_size, padding)

    @property
    def scale(self) -> np.ndarray:
        """The number of image pixels in one view pixel, as (x, y)."""
        return np.array(self.image_size) / (np.array(self.pixels.shape[1::-1]) - 2 * self.padding)


def detect_in_views(
    detector: Detector, views: Sequence[View], batch_size: int | None, min_score: float = MIN_SCORE
) -> list[Detections]:
    """Return each view's faces in its original image's coordinates.

    Views of equal shape share batches of at most `batch_size`; None limits only the pixel count.
    """
    indices_by_shape = defaultdict(list)
    for index, view in enumerate(views):
        indices_by_shape[view.pixels.shape[:2]].append(index)

    detections: dict[int, Detections] = {}
    for (height, width), indices in indices_by_shape.items():
        if max(height, width) > _MAX_UNTILED_SIDE:
            for index in indices:
                detections[index] = _detect_in_tiles(detector, views[index].pixels, min_score)
            continue
        size_limit = max(1, _MAX_BATCH_PIXELS // (width * height))
        for batch_indices in itertools.batched(indices, min(size_limit, batch_size or size_limit)):
            batch = np.stack([views[index].pixels for index in batch_indices])
            detections.update(zip(batch_indices, detector(batch, min_score), strict=True))
    return [
        detections[index].undo_resize(view.padding, view.scale) for index, view in enumerate(views)
    ]


def _detect_in_tiles(detector: Detector, image: np.ndarray, min_score: float) -> Detections:
    """Detect in overlapping tiles, and take each face from the tile that contains its center."""
    tile_results = []
    for top, left in itertools.product(*(range(0, side, _TILE_SIZE) for side in image.shape[:2])):
        x = max(0, left - _TILE_MARGIN)
        y = max(0, top - _TILE_MARGIN)
        tile = image[y : top + _TILE_SIZE + _TILE_MARGIN, x : left + _TILE_SIZE + _TILE_MARGIN]
        [detections] = detector(np.ascontiguousarray(tile)[None], min_score)
        boxes = detections.boxes + np.array([x, y, x, y])
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        is_in_tile = (centers // _TILE_SIZE * _TILE_SIZE == (left, top)).all(1)
        landmarks = detections.landmarks[is_in_tile] + (x, y)
        tile_results.append((boxes[is_in_tile], landmarks, detections.scores[is_in_tile]))
    boxes, landmarks, scores = map(np.concatenate, zip(*tile_results, strict=True))
    return Detections(boxes, landmarks, scores, detections.reference_score)
