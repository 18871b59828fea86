"""Replace the PyTorch calls that its exporters reject with equivalent ones, during tracing."""

from collections.abc import Callable
from typing import Any, override

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_ATTENTION_RANK = 4  # batch, heads, tokens and channels


class ExportableFunctionMode(TorchFunctionMode):
    """A context manager in which each function in `_REWRITES` is replaced."""

    @override
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return _REWRITES.get(func, func)(*args, **kwargs or {})


def _apply_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *arguments: Any,
    **options: Any,
) -> Tensor:
    """Compute attention of any rank with inputs of the only rank that the ONNX exporter takes."""
    if query.ndim == key.ndim == value.ndim == _ATTENTION_RANK:
        return F.scaled_dot_product_attention(query, key, value, attn_mask, *arguments, **options)
    leading_shape = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])

    def merge_leading_axes(tensor: Tensor) -> Tensor:
        matrix_shape = tensor.shape[-2:]
        return tensor.expand(*leading_shape, *matrix_shape).reshape(-1, 1, *matrix_shape)

    if attn_mask is not None and attn_mask.ndim > 2:
        attn_mask = merge_leading_axes(attn_mask)
    query, key, value = map(merge_leading_axes, (query, key, value))
    outputs = F.scaled_dot_product_attention(query, key, value, attn_mask, *arguments, **options)
    return outputs.reshape(*leading_shape, *outputs.shape[-2:])


def _apply_view(tensor: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Reshape instead: the exporter's decompositions may have strides that permit no view."""
    if options or isinstance(arguments[0], torch.dtype):
        return tensor.view(*arguments, **options)
    return tensor.reshape(*arguments)


_REWRITES: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: _apply_attention,
    Tensor.view: _apply_view,
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]
}
