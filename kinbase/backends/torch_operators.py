"""ONNX operators as PyTorch functions.

Each function takes a node's inputs as positional arguments, and its attributes as keywords under
their ONNX names. It also accepts the attributes that do not affect its result.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from kinbase.backends.torch_gradients import PReluFunction
from kinbase.backends.torch_spatial import (
    Integers,
    apply_average_pool,
    apply_conv,
    apply_max_pool,
    convert_pads,
)

# Operators that also take the keyword `training`.
MODE_DEPENDENT_OPERATORS = {"BatchNormalization", "Dropout"}
# Operators that take their constant inputs, except the first, as Python numbers or lists.
STATIC_ARGUMENT_OPERATORS = {
    *("Clip", "CumSum", "Dropout", "Expand", "Pad", "ReduceL1", "ReduceL2", "ReduceLogSumExp"),
    *("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
    *("Reshape", "Resize", "Slice", "Squeeze", "Tile", "Unsqueeze"),
}
# By `onnx.TensorProto.DataType`. The import turns every float type into FLOAT (1).
_CAST_DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
}
_SELU_ALPHA = 1.6732632
_SELU_GAMMA = 1.050701


def _to_integer_list(values: Tensor | Integers) -> list[int]:
    return values.tolist() if isinstance(values, Tensor) else list(values)


def _apply_prelu(inputs: Tensor, slope: Tensor) -> Tensor:
    is_per_channel = slope.ndim == inputs.ndim - 1 > 0 and len(slope) == slope.numel()
    # The compiler fuses the general form with the adjacent layers.
    if torch.compiler.is_compiling() or not (is_per_channel or slope.numel() == 1):
        return inputs.where(inputs > 0, inputs * slope.to(inputs.dtype))
    return PReluFunction.apply(inputs, slope)


def _apply_batch_norm(
    inputs: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training: bool,
) -> Tensor:
    # `momentum` is the weight of the old statistics in ONNX and MXNet, and of the new in PyTorch.
    return F.batch_norm(inputs, mean, variance, scale, shift, training, 1 - momentum, epsilon)


def _apply_layer_norm(
    inputs: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> Tensor:
    return F.layer_norm(inputs, inputs.shape[axis:], scale, shift, epsilon)


def _apply_instance_norm(
    inputs: Tensor, scale: Tensor, shift: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return F.group_norm(inputs, inputs.shape[1], scale, shift, epsilon)


def _apply_local_response_norm(
    inputs: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    # For an even `size`, PyTorch's window has its longer side first, and ONNX's last.
    return F.local_response_norm(inputs.flip(1), size, alpha, beta, bias).flip(1)


def _apply_gemm(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * F.linear(inputs.T if transA else inputs, weight if transB else weight.T)
    return product if bias is None else product + beta * bias


def _apply_dropout(inputs: Tensor, ratio: float = 0.5, *, training: bool, seed: int = 0) -> Tensor:
    if not (training and 0 < ratio < 1 and inputs.is_cpu) or torch.compiler.is_compiling():
        return F.dropout(inputs, ratio, training)
    # On a CPU, PyTorch samples the elements one by one. Splitting each random int64 into four
    # int16 is ten times as fast.
    element_count = inputs.numel()
    random_words = torch.empty(element_count // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    is_kept = random_words.view(torch.int16)[:element_count].ge_(int(ratio * 2**16) - 2**15)
    mask = is_kept.to(inputs.dtype).mul_(1 / (1 - ratio))
    dense_strides = torch.empty_like(inputs, device="meta").stride()
    return inputs * mask.as_strided(inputs.shape, dense_strides)


def _apply_division(dividend: Tensor, divisor: Tensor) -> Tensor:
    rounding_mode = None if dividend.is_floating_point() else "trunc"
    return torch.div(dividend, divisor, rounding_mode=rounding_mode)


def _apply_clip(
    inputs: Tensor, minimum: Tensor | float | None = None, maximum: Tensor | float | None = None
) -> Tensor:
    if minimum is None and maximum is None:
        return inputs
    if isinstance(minimum, Tensor | None) or isinstance(maximum, Tensor | None):
        inputs = inputs if minimum is None else inputs.clamp_min(minimum)
        return inputs if maximum is None else inputs.clamp_max(maximum)
    return inputs.clamp(minimum, maximum)


def _apply_cumulative_sum(
    inputs: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    if reverse:
        return _apply_cumulative_sum(inputs.flip(axis), axis, exclusive=exclusive).flip(axis)
    if exclusive:
        zeros = torch.zeros_like(inputs.narrow(axis, 0, 1))
        inputs = torch.cat([zeros, inputs.narrow(axis, 0, inputs.shape[axis] - 1)], axis)
    return inputs.cumsum(axis)


def _apply_depth_to_space(inputs: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        inputs = inputs.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(inputs, blocksize)


def _apply_space_to_depth(inputs: Tensor, *, blocksize: int) -> Tensor:
    outputs = F.pixel_unshuffle(inputs, blocksize)
    return outputs.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)


def _apply_expand(inputs: Tensor, shape: Tensor | Integers) -> Tensor:
    return inputs.expand(torch.broadcast_shapes(inputs.shape, _to_integer_list(shape)))


def _apply_gather(inputs: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    leading_slices: tuple[slice | Tensor, ...] = (slice(None),) * (axis % inputs.ndim)
    return inputs[(*leading_slices, indices)]


def _apply_reshape(inputs: Tensor, shape: Tensor | Integers, *, allowzero: int = 0) -> Tensor:
    sizes = [size or inputs.shape[axis] for axis, size in enumerate(_to_integer_list(shape))]
    return inputs.reshape(sizes)


def _apply_unsqueeze(inputs: Tensor, axes: Integers) -> Tensor:
    output_rank = inputs.ndim + len(axes)
    for axis in sorted(axis % output_rank for axis in axes):
        inputs = inputs.unsqueeze(axis)
    return inputs


def _apply_slice(
    inputs: Tensor,
    starts: Tensor | Integers,
    ends: Tensor | Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Tensor:
    slices = [slice(None)] * inputs.ndim
    bounds = zip(_to_integer_list(starts), _to_integer_list(ends), strict=True)
    for index, (start, end) in enumerate(bounds):
        axis = axes[index] if axes else index
        step = steps[index] if steps else 1
        if step < 0:  # PyTorch slices only forwards, and -1 - i is index i of the flipped axis
            inputs = inputs.flip(axis)
            slices[axis] = slice(-1 - start, -1 - end, -step)
        else:
            slices[axis] = slice(start, end, step)
    return inputs[tuple(slices)]


def _apply_pad(inputs: Tensor, pads: Integers, value: float | Tensor | None = None) -> Tensor:
    return F.pad(inputs, convert_pads(pads), value=0.0 if value is None else float(value))


def _apply_resize(
    inputs: Tensor,
    roi: None,
    scales: Sequence[float] | None,
    sizes: Tensor | None = None,
    **modes: str,
) -> Tensor:
    """Implement only nearest-neighbour upsampling, for the feature pyramids of detectors."""
    spatial_sizes = None if sizes is None else _to_integer_list(sizes)[2:]
    return F.interpolate(inputs, spatial_sizes, scales and list(scales[2:]))


def _make_reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply_reduction(
        inputs: Tensor,
        axes: Integers | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        if not axes and noop_with_empty_axes:
            return reduce(inputs[None], dim=[0], keepdim=False)  # a norm still takes its `abs`
        return reduce(inputs, dim=axes or list(range(inputs.ndim)), keepdim=bool(keepdims))

    return apply_reduction


def _reduce_product(inputs: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    for axis in dim:
        inputs = inputs.prod(axis, keepdim=True)
    return inputs if keepdim else inputs.squeeze(dim)


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Add": operator.add,
    "And": torch.logical_and,
    "Atan": torch.atan,
    "AveragePool": apply_average_pool,
    "BatchNormalization": _apply_batch_norm,
    "Cast": lambda x, to: x.to(_CAST_DTYPES[to]),
    "Ceil": torch.ceil,
    "Clip": _apply_clip,
    "Concat": lambda *tensors, axis: torch.cat(tensors, axis),
    "Conv": apply_conv,
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "CumSum": _apply_cumulative_sum,
    "DepthToSpace": _apply_depth_to_space,
    "Div": _apply_division,
    "Dropout": _apply_dropout,
    "Einsum": lambda *tensors, equation: torch.einsum(equation, *tensors),
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": _apply_expand,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Floor": torch.floor,
    "Gather": _apply_gather,
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "Gemm": _apply_gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": _apply_instance_norm,
    "IsNaN": torch.isnan,
    "LRN": _apply_local_response_norm,
    "LayerNormalization": _apply_layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "LpNormalization": lambda x, axis=-1, p=2: F.normalize(x, p, axis),
    "MatMul": operator.matmul,
    "Max": lambda *tensors: functools.reduce(torch.maximum, tensors),
    "MaxPool": apply_max_pool,
    "Min": lambda *tensors: functools.reduce(torch.minimum, tensors),
    "Mod": lambda x, y, fmod=0: torch.fmod(x, y) if fmod else torch.remainder(x, y),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "PRelu": _apply_prelu,
    "Pad": _apply_pad,
    "Pow": operator.pow,
    "Range": lambda start, stop, step: torch.arange(start, stop, step, device=stop.device),
    "Reciprocal": torch.reciprocal,
    "ReduceL1": _make_reduction(lambda x, **options: x.abs().sum(**options)),
    "ReduceL2": _make_reduction(torch.linalg.vector_norm),
    "ReduceLogSumExp": _make_reduction(torch.logsumexp),
    "ReduceMax": _make_reduction(torch.amax),
    "ReduceMean": _make_reduction(torch.mean),
    "ReduceMin": _make_reduction(torch.amin),
    "ReduceProd": _make_reduction(_reduce_product),
    "ReduceSum": _make_reduction(torch.sum),
    "ReduceSumSquare": _make_reduction(lambda x, **options: x.square().sum(**options)),
    "Relu": F.relu,
    "Reshape": _apply_reshape,
    "Resize": _apply_resize,
    "Round": torch.round,
    "Selu": lambda x, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: gamma * F.elu(x, alpha),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], device=x.device),
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    "Slice": _apply_slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "SpaceToDepth": _apply_space_to_depth,
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze(axes) if axes else x.squeeze(),
    "Sub": operator.sub,
    "Tan": torch.tan,
    "Tanh": torch.tanh,
    "ThresholdedRelu": lambda x, alpha=1.0: F.threshold(x, alpha, 0),
    "Tile": lambda x, repeats: x.repeat(_to_integer_list(repeats)),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _apply_unsqueeze,
    "Where": torch.where,
    "Xor": torch.logical_xor,
}
