"""Updates in proportion to each weight's magnitude, so that one learning rate suits any network.

Rescaling a layer's inputs or outputs, with the inverse scaling in the adjacent layer, changes
neither the network's function nor the effect of these updates on it.
"""

import numpy as np
import torch
from torch import Tensor

from kinbase.graph import Graph

_SINKHORN_ITERATIONS = 20


def compute_weight_scales(graph: Graph) -> dict[str, np.ndarray]:
    """Return the typical magnitude of each element of each weight to train, by weight name.

    BatchNorm shifts before the last linear layer are omitted, and so are not trained: a later
    BatchNorm cancels them, so their gradient is only rounding error.
    """
    scales: dict[str, np.ndarray] = {}
    trailing_shift_scales: dict[str, np.ndarray] = {}
    for node in graph.nodes:
        weight = graph.weights.get(node.inputs[1]) if len(node.inputs) > 1 else None
        if weight is None:
            continue
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            scales[node.inputs[1]] = _compute_matrix_scales(weight)
            trailing_shift_scales = {}
        elif node.op_type == "BatchNormalization":
            scale_name, shift_name = node.inputs[1:3]
            scales[scale_name] = abs(weight)
            trailing_shift_scales[shift_name] = abs(weight)
    scales |= trailing_shift_scales
    trainable_names = set(graph.get_trainable_weight_names())
    return {name: scale for name, scale in scales.items() if name in trainable_names}


@torch.no_grad()
def rescale_gradient(gradient: Tensor, scales: Tensor, target_rms: float) -> None:
    """Normalise `gradient` in place, to a root mean square of `target_rms` in units of `scales`."""
    gradient *= scales
    gradient *= target_rms * gradient.numel() ** 0.5 / gradient.norm().clamp(min=1e-30)
    gradient *= scales


def _compute_matrix_scales(weight: np.ndarray) -> np.ndarray:
    """Return rank-one scales by which each row and column of `weight` has a mean square of 1.

    This is Sinkhorn-Knopp balancing of the squared weights, averaged over any kernel axes.
    """
    squares = np.square(weight, dtype=float).reshape(*weight.shape[:2], -1).mean(2)
    column_factors = np.ones(squares.shape[1])
    for _ in range(_SINKHORN_ITERATIONS):
        row_factors = squares @ _invert_nonzero(column_factors) / len(column_factors)
        column_factors = _invert_nonzero(row_factors) @ squares / len(row_factors)
    scales = np.sqrt(np.outer(row_factors, column_factors)).astype(np.float32)
    scales[scales < np.finfo(np.float32).tiny ** 0.5] = 0  # subnormal arithmetic is slow
    kernel_axes = [1] * (weight.ndim - 2)
    return scales.reshape(*scales.shape, *kernel_axes)


def _invert_nonzero(values: np.ndarray) -> np.ndarray:
    """Return the reciprocals of `values`, and 0 for a value that is practically 0."""
    return np.asarray(np.divide(1, values, np.zeros_like(values), where=values > 1e-200))
