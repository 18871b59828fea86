"""The input size and scaling that a network expects, parsed from text or inferred from a graph."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kinbase.constants import CROP_SIZE
from kinbase.errors import InputScalingError, format_option
from kinbase.graph import Graph

# SphereFace's alignment template is ArcFace's without a margin on the left and on the right.
NARROW_WIDTH = 96
NARROW_MARGIN = (CROP_SIZE - NARROW_WIDTH) // 2

_ARITHMETIC_OPERATORS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_REARRANGING_OPERATORS = {"Identity", "Slice", "Gather", "Transpose"}


@dataclass(frozen=True)
class Preprocessing:
    """The network takes `(pixel - mean) / std`, where pixels are in [0, 255].

    The field names are keys of `model.json`.

    Attributes:
        mean: One value, or one for each channel in the network's channel order.
        std: As many values as `mean`.
        bgr: Whether the channel order is BGR and not RGB.
        height: The input height in pixels.
        width: The input width in pixels.
    """

    mean: float | tuple[float, float, float] = 0.0
    std: float | tuple[float, float, float] = 1.0
    bgr: bool = False
    height: int = CROP_SIZE
    width: int = CROP_SIZE

    def __str__(self) -> str:
        """Return the scaling in the syntax of `parse_input_scaling`."""
        numbers = [f"{number:g}" for number in np.r_[self.mean, self.std]]
        return ",".join(["bgr" if self.bgr else "rgb", *numbers])

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their stored keys, which model hashes depend on."""
        return {
            "mean": self.mean,
            "std": self.std,
            "bgr": self.bgr,
            "height": self.height,
            "width": self.width,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`, also after JSON has turned tuples into lists."""
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()
        }
        return cls(**fields)

    @property
    def is_per_channel(self) -> bool:
        """Whether `mean` and `std` have one value for each channel."""
        return isinstance(self.mean, tuple)

    @property
    def is_narrow(self) -> bool:
        """Whether the network uses SphereFace's alignment template."""
        return (self.height, self.width) == (CROP_SIZE, NARROW_WIDTH)

    def resize_crops(self, crops: np.ndarray) -> np.ndarray:
        """Return aligned crops of shape (N, 112, 112, 3) as (N, height, width, 3)."""
        if crops.shape[1:3] == (self.height, self.width):
            return crops
        if self.is_narrow:
            return np.ascontiguousarray(crops[:, :, NARROW_MARGIN:-NARROW_MARGIN])
        from kinbase.io.opencv import cv2

        return np.stack([cv2.resize(crop, (self.width, self.height)) for crop in crops])

    def normalize_pixels[Batch: Any](self, pixels: Batch) -> Batch:
        """Reorder and scale a float array or tensor of RGB pixels of shape (N, 3, H, W)."""
        reordered: Any = pixels[:, [2, 1, 0]] if self.bgr else pixels
        if self.is_per_channel:
            create_vector: Any = getattr(pixels, "new_tensor", np.float32)
            mean = create_vector(self.mean)[:, None, None]
            std = create_vector(self.std)[:, None, None]
            return (reordered - mean) / std
        if (self.mean, self.std) == (0, 1):
            return reordered
        return (reordered - self.mean) / self.std


RAW_PIXELS = Preprocessing()  # [0, 255]
CENTERED_PIXELS = Preprocessing(127.5, 127.5)  # [-1, 1]


def parse_input_scaling(text: str) -> Preprocessing:
    """Parse "ORDER,MEAN,STD", where MEAN and STD may have one value for each channel.

    Values for pixels in [0, 1], such as torchvision's, are converted to [0, 255].

    Raises:
        InputScalingError: `text` is malformed, or a standard deviation is 0.
    """
    channel_order, *tokens = re.split(r"[\s,;:/()\[\]]+", text.lower().strip(" )]"))
    if channel_order not in ("rgb", "bgr"):
        raise _make_syntax_error(text, "the channel order must be rgb or bgr")
    if not all(re.fullmatch(r"\d+\.?\d*|\.\d+", token) for token in tokens):
        raise _make_syntax_error(text, "MEAN and STD must be non-negative decimal numbers")
    if len(tokens) not in (2, 4, 6):
        raise _make_syntax_error(text, "it must have 2, 4 or 6 numbers")
    means, stds = np.split(np.array(tokens, float), [1 if len(tokens) == 2 else 3])
    if not stds.all():
        raise _make_syntax_error(text, "STD must not be 0")

    if stds.max() < 1 and means.max() <= 1:
        means = (255 * means).round(6)
        stds = (255 * stds).round(6)
    bgr = channel_order == "bgr"
    if np.ptp(means) == 0 and np.ptp(stds) == 0:
        return Preprocessing(float(means[0]), float(stds[0]), bgr)
    return Preprocessing(tuple(means.tolist()), tuple(np.resize(stds, 3).tolist()), bgr)


def infer_input_scaling(graph: Graph) -> Preprocessing | None:
    """Return the scaling that the graph's operators or weight names imply, or None if unknown."""
    if has_builtin_scaling(graph):
        return RAW_PIXELS
    is_arcface_torch = "fc.weight" in graph.weights and any(
        name.startswith("layer1.0.") for name in graph.weights
    )
    return CENTERED_PIXELS if is_arcface_torch else None


def has_builtin_scaling(graph: Graph) -> bool:
    """Return whether the leading operators map [0, 255] to a range of normalised size."""
    pixel_range = np.array([0.0, 255.0])
    for node in graph.nodes:
        constants = [graph.weights[name] for name in node.inputs if name in graph.weights]
        if node.op_type in _ARITHMETIC_OPERATORS and len(constants) == 1:
            pixel_range = _ARITHMETIC_OPERATORS[node.op_type](pixel_range, constants[0].mean())
        elif node.op_type == "BatchNormalization":
            running_mean, running_variance = constants[2:4]
            std = np.sqrt(running_variance.mean() + 1e-5)
            pixel_range = (pixel_range - running_mean.mean()) / std
        elif node.op_type not in _REARRANGING_OPERATORS:
            break
    return bool(0.5 < np.ptp(pixel_range) < 10)


def _make_syntax_error(text: str, reason: str) -> InputScalingError:
    return InputScalingError(
        f"{format_option('input_scaling')} is {text!r}, but {reason}: write ORDER,MEAN,STD, such "
        "as rgb,127.5,127.5 or bgr,0,1, or with three means and three standard deviations."
    )
