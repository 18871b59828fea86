"""Autograd functions whose backward pass is faster on a CPU than PyTorch's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_CACHE_ELEMENTS_PER_THREAD = 1 << 17
_MIN_POINTWISE_CHANNELS = 256


class PReluFunction(torch.autograd.Function):
    """PReLU with a vectorised, cache-blocked gradient. PyTorch's is a scalar loop."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, slope)
        return F.prelu(inputs, slope.reshape(-1).to(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor]:
        inputs, slope = ctx.saved_tensors
        input_grad = torch.empty_like(inputs)
        slope_grad = torch.zeros_like(slope)
        chunk_size = len(inputs)
        if inputs.is_cpu:
            cache_elements = _CACHE_ELEMENTS_PER_THREAD * torch.get_num_threads()
            chunk_size = max(1, cache_elements // inputs[0].numel())
        for input_chunk, output_grad_chunk, input_grad_chunk in zip(
            inputs.split(chunk_size),
            output_grad.to(inputs.dtype).split(chunk_size),
            input_grad.split(chunk_size),
            strict=True,
        ):
            # First the gradient where the input is positive, then that of the remainder.
            torch.ops.aten.threshold_backward.grad_input(
                output_grad_chunk, input_chunk, 0, grad_input=input_grad_chunk
            )
            negative_grad = output_grad_chunk - input_grad_chunk
            input_grad_chunk.addcmul_(negative_grad, slope.to(inputs.dtype))
            slope_grad += negative_grad.mul_(input_chunk).sum_to_size(slope.shape)
        return input_grad, slope_grad


class PointwiseConvFunction(torch.autograd.Function):
    """A wide 1×1 convolution, whose weight gradient is fastest as one matrix product."""

    @staticmethod
    def is_applicable(inputs: Tensor, weight: Tensor) -> bool:
        """Return whether to use this function for a dense convolution without stride or padding."""
        return (
            inputs.is_cpu
            and not torch.is_autocast_enabled("cpu")
            and inputs.requires_grad
            and weight.shape[1] >= _MIN_POINTWISE_CHANNELS
            and weight.shape[2:] == (1, 1)
        )

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return F.conv2d(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        input_rows = inputs.permute(0, 2, 3, 1).flatten(0, 2)
        grad_rows = output_grad.permute(0, 2, 3, 1).flatten(0, 2)
        input_grad = F.conv2d(output_grad, weight.transpose(0, 1))
        weight_grad = (grad_rows.T @ input_rows).view(weight.shape)
        bias_grad = grad_rows.sum(0) if ctx.needs_input_grad[2] else None
        return input_grad, weight_grad, bias_grad


class DepthwiseConvFunction(torch.autograd.Function):
    """A 3×3 depthwise convolution in bf16, whose input gradient is another such convolution.

    With a stride, PyTorch has only a reference kernel for it, which is twenty times slower.
    """

    @staticmethod
    def is_applicable(inputs: Tensor, weight: Tensor) -> bool:
        """Return whether to use this function for a convolution with padding and dilation 1."""
        return (
            inputs.is_cpu
            and inputs.dtype == torch.bfloat16
            and not torch.compiler.is_compiling()
            and inputs.requires_grad
            and weight.shape == (inputs.shape[1], 1, 3, 3)
        )

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: int
    ) -> Tensor:
        ctx.stride = stride
        ctx.save_for_backward(inputs, weight.to(inputs.dtype))
        return F.conv2d(inputs, weight, bias, stride, padding=1, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        inputs, weight = ctx.saved_tensors
        stride = ctx.stride
        channel_count = len(weight)
        output_grad = output_grad.contiguous(memory_format=torch.channels_last)
        _, weight_grad, bias_grad = torch.ops.aten.convolution_backward(
            output_grad,
            inputs,
            weight,
            bias_sizes=[channel_count],
            stride=[stride, stride],
            padding=[1, 1],
            dilation=[1, 1],
            transposed=False,
            output_padding=[0, 0],
            groups=channel_count,
            output_mask=[False, True, ctx.needs_input_grad[2]],
        )
        dilated_grad = output_grad
        if stride > 1:
            dilated_grad = torch.zeros_like(inputs)
            dilated_grad[..., ::stride, ::stride] = output_grad
        input_grad = F.conv2d(dilated_grad, weight.flip(2, 3), padding=1, groups=channel_count)
        return input_grad, weight_grad, bias_grad, None
