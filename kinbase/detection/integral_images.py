"""Resize images and their regions by adaptive average pooling, as PyTorch's "area" mode does.

OpenCV's area interpolation gives other values, because it weights partly covered pixels.
"""

import numpy as np

from kinbase.io.opencv import cv2


class IntegralImages:
    """The summed-area tables of RGB uint8 images of shape (N, H, W, 3). Results are float32.

    Attributes:
        size: The images' width and height.
    """

    def __init__(self, images: np.ndarray) -> None:
        image_count, height, width, _ = images.shape
        self.size = (width, height)
        # The totals of a large image overflow, but their differences stay exact.
        self._sums = np.empty((image_count, height + 1, width + 1, 3), np.int32)
        for image, sums in zip(images, self._sums, strict=True):
            cv2.integral(image, sums, cv2.CV_32S)

    def resize_images(self, width: int, height: int, rows: slice) -> np.ndarray:
        """Return the `rows` of each image after resizing it to `width` × `height`."""
        left, right = _compute_bin_edges(np.array(0), np.array(self.size[0]), width)
        top, bottom = _compute_bin_edges(np.array(0), np.array(self.size[1]), height)[:, rows]
        row_sums = self._sums.take(bottom, 1) - self._sums.take(top, 1)
        sums = row_sums.take(right, 2) - row_sums.take(left, 2)
        return np.divide(sums, np.outer(bottom - top, right - left)[..., None], dtype=np.float32)

    def resize_regions(
        self, image_indices: np.ndarray, starts: np.ndarray, stops: np.ndarray, side: int
    ) -> np.ndarray:
        """Return K rectangles as an array of shape (K, `side`, `side`, 3).

        Args:
            image_indices: The image of each rectangle, of shape (K,).
            starts: The (x, y) of each one's first pixel, of shape (K, 2).
            stops: The (x, y) after its last pixel.
            side: The side of the resized rectangles.
        """
        left, right = _compute_bin_edges(starts[:, :1], stops[:, :1], side)[:, :, None, :]
        top, bottom = _compute_bin_edges(starts[:, 1:], stops[:, 1:], side)[:, :, :, None]
        _, row_count, column_count, _ = self._sums.shape
        first_rows = row_count * image_indices[:, None, None]

        def get_sums(y: np.ndarray, x: np.ndarray) -> np.ndarray:
            return self._sums.reshape(-1, 3).take((first_rows + y) * column_count + x, 0)

        sums = get_sums(bottom, right) - get_sums(top, right)
        sums -= get_sums(bottom, left) - get_sums(top, left)
        return np.divide(sums, ((bottom - top) * (right - left))[..., None], dtype=np.float32)


def _compute_bin_edges(start: np.ndarray, stop: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the starts and the stops of `bin_count` equal bins, rounded outward to pixels."""
    edges = (stop - start) * np.arange(bin_count + 1)
    return np.asarray(
        start + np.stack([edges[..., :-1] // bin_count, -(-edges[..., 1:] // bin_count)])
    )
