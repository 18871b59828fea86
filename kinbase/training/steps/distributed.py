"""Collective operations that give a batch split across processes its single-process gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kinbase.backends.torch_operators import OPERATORS
from kinbase.distributed import get_rank_slice


class _AllReduceSum(torch.autograd.Function):
    """The sum over processes. Every process's loss depends on it, so its gradient is summed too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _AllReduceSum.forward(ctx, gradient)


def gather_embeddings(local_embeddings: Tensor, batch_size: int) -> Tensor:
    """Return the embeddings of the whole batch in every process, differentiably."""
    rank_slice = get_rank_slice(batch_size)
    padded = F.pad(local_embeddings, (0, 0, rank_slice.start, batch_size - rank_slice.stop))
    embeddings: Tensor = _AllReduceSum.apply(padded)
    return embeddings


def apply_sync_batch_norm(
    inputs: Tensor,
    scale: Tensor,
    shift: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    epsilon: float,
    momentum: float,
) -> Tensor:
    """Run PyTorch's SyncBatchNorm on a graph's tensors, and update the running statistics.

    As in ONNX, `momentum` is the weight of the old statistics.
    """
    layer = torch.nn.SyncBatchNorm(len(scale), epsilon, 1 - momentum, device="meta")
    layer_tensors = {
        "weight": scale,
        "bias": shift,
        "running_mean": running_mean,
        "running_var": running_variance,
    }
    outputs: Tensor = torch.func.functional_call(layer, layer_tensors, inputs)
    return outputs


def _apply_distributed_batch_norm(
    inputs: Tensor,
    scale: Tensor,
    shift: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training: bool,
) -> Tensor:
    """Normalise by the statistics of the whole batch. SyncBatchNorm does not support a CPU."""
    if not inputs.is_cpu:
        return apply_sync_batch_norm(
            inputs, scale, shift, running_mean, running_variance, epsilon, momentum
        )
    axes = [0, *range(2, inputs.ndim)]
    local_variance, local_mean = (
        moment.double() for moment in torch.var_mean(inputs.float(), axes, correction=0)
    )
    local_count = inputs.numel() // inputs.shape[1]
    local_moments = torch.stack(
        [torch.ones_like(local_mean), local_mean, local_variance + local_mean**2]
    )
    count, sums, sums_of_squares = _AllReduceSum.apply(local_moments * local_count)
    mean = (sums / count).float()
    variance = (sums_of_squares / count - (sums / count) ** 2).float()
    with torch.no_grad():
        running_mean.lerp_(mean, 1 - momentum)
        running_variance.lerp_(variance * (count / (count - 1)).float(), 1 - momentum)
    factor = scale * (variance + epsilon).rsqrt()
    shape = (-1, *[1] * (inputs.ndim - 2))
    return ((inputs - mean.view(shape)) * factor.view(shape) + shift.view(shape)).to(inputs.dtype)


DISTRIBUTED_OPERATORS = {**OPERATORS, "BatchNormalization": _apply_distributed_batch_norm}
