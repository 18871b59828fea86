"""Identify the image input of an ONNX face network."""

from typing import Any, NamedTuple

import numpy as np
import onnx

from kinbase.constants import CROP_SIZE
from kinbase.errors import UnsupportedModelError


class ImageInput(NamedTuple):
    """The input of an ONNX face network. `batch_size` is 0 if it is dynamic."""

    name: str
    batch_size: int
    height: int
    width: int
    channels_last: bool
    dtype: np.dtype[Any]

    @property
    def shape(self) -> list[int]:
        """The NHWC or NCHW shape."""
        if self.channels_last:
            return [self.batch_size, self.height, self.width, 3]
        return [self.batch_size, 3, self.height, self.width]


def get_image_input(model: onnx.ModelProto, model_name: object) -> ImageInput:
    """Return the model's only input. A dynamic height or width is taken to be `CROP_SIZE`.

    Raises:
        UnsupportedModelError: The input is not one batch of three-channel images.
    """
    # Old and quantised files also list weights as inputs, including weights that were removed.
    weight_names = {tensor.name for tensor in model.graph.initializer}
    used_names = {name for node in model.graph.node for name in node.input} - weight_names
    inputs = [value for value in model.graph.input if value.name in used_names]
    if len(inputs) != 1:
        raise UnsupportedModelError(
            f"{model_name} is not a face network: it has {len(inputs)} inputs, not one."
        )
    shape = [_read_dimension(dimension) for dimension in inputs[0].type.tensor_type.shape.dim]
    channels_last = len(shape) == 4 and shape[1] != 3 and shape[3] == 3
    channels_first = len(shape) == 4 and shape[1] in (0, 3)
    if not (channels_last or channels_first):
        raise UnsupportedModelError(
            f"{model_name} is not a face network: its input is not N×3×H×W or N×H×W×3 images."
        )
    height, width = shape[1:3] if channels_last else shape[2:]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(inputs[0].type.tensor_type.elem_type)
    return ImageInput(
        inputs[0].name, shape[0], height or CROP_SIZE, width or CROP_SIZE, channels_last, dtype
    )


def _read_dimension(dimension: onnx.TensorShapeProto.Dimension) -> int:
    """Return the size, or 0 if it is dynamic. PyTorch names one that tracing fixed by its size."""
    if dimension.dim_param.isdecimal():
        return int(dimension.dim_param)
    return max(0, dimension.dim_value)
