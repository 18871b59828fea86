"""Inference with PyTorch: folded BatchNorm, channels-last layout and mixed precision."""

from typing import override

import numpy as np
import torch
from torch import Tensor

from kinbase.backends.compute import ComputeConfig
from kinbase.backends.cuda_graphs import CapturedFunction
from kinbase.backends.runner import GraphProvider, PendingOutputs, Runner
from kinbase.backends.torch_conv_fusion import (
    FUSED_CONV,
    FUSED_OPERATORS,
    can_fuse_convolutions,
    fuse_convolutions,
)
from kinbase.backends.torch_device import (
    DeviceContext,
    PixelNormalizer,
    convert_images,
    create_device_context,
    start_download,
    translate_memory_errors,
)
from kinbase.backends.torch_fusion import can_fuse_epilogues, fuse_epilogues
from kinbase.backends.torch_network import GraphModule
from kinbase.graph import Graph
from kinbase.graph.batch_norm import optimize_for_inference


class TorchRunner(Runner):
    """Runs a graph on a CPU, or asynchronously on a GPU."""

    def __init__(self, provider: GraphProvider, compute: ComputeConfig) -> None:
        graph, self.preprocessing = provider.load()
        self.is_asynchronous = compute.device != "cpu"
        self.batch_size = 256 if self.is_asynchronous else 32
        context = create_device_context(compute)
        with translate_memory_errors():
            module = _load_module(graph, context)
            normalize_pixels = PixelNormalizer(self.preprocessing, context.device)

        # Not a method, whose reference cycle would delay freeing the device's memory.
        def run_network(images: Tensor) -> list[Tensor]:
            with context.autocast():
                outputs = module(normalize_pixels(convert_images(images)))
            return [output.float() for output in outputs]

        self._context = context
        self._run_network = CapturedFunction(run_network, "the network")

    @override
    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        return self.start_batch(images)()

    @override
    def start_batch(self, images: np.ndarray) -> PendingOutputs:
        # A capture in inference mode would leave tensors that a later capture cannot update.
        with translate_memory_errors(), torch.inference_mode(False), torch.no_grad():
            inputs = self._context.upload_array(images)
            if not inputs.is_cuda:
                return start_download(self._run_network(inputs))
            outputs = self._run_network(_pad_batch(inputs, self.max_batch_size))
            return start_download([output[: len(images)] for output in outputs])


def _pad_batch(images: Tensor, max_size: int) -> Tensor:
    """Append black images up to a power of two, because cuDNN plans anew for each batch size."""
    padded_size = min(1 << (len(images) - 1).bit_length(), max_size)
    if padded_size <= len(images):
        return images
    return torch.cat([images, images.new_zeros(padded_size - len(images), *images.shape[1:])])


def _load_module(graph: Graph, context: DeviceContext) -> GraphModule:
    graph = optimize_for_inference(graph)
    if can_fuse_epilogues(context.device):
        graph = fuse_epilogues(graph)
        if can_fuse_convolutions(context.device, context.dtype):
            graph = fuse_convolutions(graph)
    module = GraphModule(graph, FUSED_OPERATORS, share_weights=True).to(context.device).eval()
    tensors = module.get_tensors()
    for node in graph.nodes:
        # Autocast would convert the filters again for each batch, and a fused kernel needs them so.
        if node.op_type in ("Conv", FUSED_CONV) and node.inputs[1] in tensors:
            filters = tensors[node.inputs[1]]
            filters.data = filters.data.to(context.dtype)
    return module
