"""Restore BatchNorm layers that an export folded into the weights, without changing the output."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kinbase.backends.torch_device import DeviceContext
from kinbase.backends.torch_network import GraphModule
from kinbase.graph import Graph
from kinbase.graph.batch_norm import find_folded_layers, unfold_batch_norm
from kinbase.progress import logger

_BATCH_SIZE = 8


def restore_batch_norm(
    graph: Graph,
    load_inputs: Callable[[np.ndarray], Tensor],
    indices: np.ndarray,
    device_context: DeviceContext,
) -> Graph:
    """Return `graph` with a BatchNorm after each folded layer.

    Args:
        graph: The layers to train.
        load_inputs: Maps image indices to the graph's input.
        indices: The images on which the new layers' statistics are measured.
        device_context: The device that runs the graph.
    """
    # An MXNet symbol is the network as it was trained, so nothing in it is folded.
    layer_outputs = [] if graph.mxnet_symbol else find_folded_layers(graph)
    if not layer_outputs:
        return graph
    logger.info("Restoring BatchNorm after %d layers.", len(layer_outputs))
    module = GraphModule(replace(graph, output_names=layer_outputs))
    module = module.to(device_context.device).eval()

    batch_moments: dict[str, list[np.ndarray]] = {name: [] for name in layer_outputs}
    with torch.inference_mode():
        for batch_indices in np.array_split(indices, max(1, len(indices) // _BATCH_SIZE)):
            outputs = module(load_inputs(batch_indices))
            for name, output in zip(layer_outputs, outputs, strict=True):
                batch_moments[name].append(_compute_channel_moments(output))
    moments = {name: _pool_moments(batch_moments[name]) for name in layer_outputs}
    return unfold_batch_norm(graph, moments)


def _compute_channel_moments(activations: Tensor) -> np.ndarray:
    """Return the mean and the variance of each channel, with shape (2, channels)."""
    axes = [0, *range(2, activations.ndim)]
    mean = activations.mean(axes, keepdim=True)
    variance = (activations - mean).square_().mean(axes)
    return torch.stack([mean.flatten(), variance]).numpy(force=True)


def _pool_moments(batch_moments: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Combine the batches' means and variances by the law of total variance."""
    means, variances = np.stack(batch_moments, 1).astype(float)
    return means.mean(0), variances.mean(0) + means.var(0)
