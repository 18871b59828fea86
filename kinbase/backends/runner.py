"""The inference interface that every engine implements, and batching on top of it."""

import pkgutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from kinbase.backends.compute import ComputeConfig
from kinbase.errors import DeviceMemoryError
from kinbase.graph import Graph
from kinbase.graph.preprocessing import Preprocessing
from kinbase.progress import logger

# By name, so that only the selected engine is imported.
_RUNNER_CLASSES = {
    "openvino": "kinbase.backends.openvino_runner:OpenVinoRunner",
    "torch": "kinbase.backends.torch_runner:TorchRunner",
    "mxnet": "kinbase.backends.mxnet_runner:MXNetRunner",
}

# Waits for a network's outputs, and returns them.
type PendingOutputs = Callable[[], list[np.ndarray]]


@dataclass(frozen=True)
class GraphProvider:
    """A network that is loaded only if the engine has no compiled form of it in its cache.

    Attributes:
        load: Returns the graph and the preprocessing of its input.
        cache_key: A hash of all that `load` returns, or "" to disable the cache.
        fixed_input_size: Whether all images have the preprocessing's height and width, as an
            embedder's crops do. A detector's photos do not.
    """

    load: Callable[[], tuple[Graph, Preprocessing]]
    cache_key: str = ""
    fixed_input_size: bool = True

    @classmethod
    def from_graph(cls, graph: Graph, preprocessing: Preprocessing) -> Self:
        """Return an uncached provider of a graph that is already in memory."""
        return cls(lambda: (graph, preprocessing))


class Runner(ABC):
    """A network that is ready for inference.

    Attributes:
        preprocessing: The network's input size and scaling. The runner applies the scaling.
        batch_size: The number of crops per call that gives the highest throughput.
        max_batch_size: A limit that `run_in_batches` lowers when the device runs out of memory.
        is_asynchronous: Whether `start_batch` returns before the outputs are computed.
    """

    preprocessing: Preprocessing
    batch_size: int
    max_batch_size: int = sys.maxsize
    is_asynchronous: bool = False

    @abstractmethod
    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        """Return the graph's float32 outputs for uint8 RGB images of shape (N, H, W, 3)."""

    def start_batch(self, images: np.ndarray) -> PendingOutputs:
        """Start to compute `self(images)`, and return a function that waits for the result."""
        outputs = self(images)
        return lambda: outputs


def open_runner(provider: GraphProvider, compute: ComputeConfig) -> Runner:
    """Load the network into the engine that `compute` resolves to."""
    compute = compute.resolve_auto_settings()
    runner_class = pkgutil.resolve_name(_RUNNER_CLASSES[compute.engine])
    runner: Runner = runner_class(provider, compute)
    return runner


def run_in_batches(runner: Runner, images: np.ndarray, batch_size: int | None) -> list[np.ndarray]:
    """Return the outputs for any number of images. See `start_batches`."""
    return start_batches(runner, images, batch_size)()


def start_batches(runner: Runner, images: np.ndarray, batch_size: int | None) -> PendingOutputs:
    """Start to run any number of images, and return a function that waits for the outputs.

    If the device runs out of memory, the batch size is halved, also for later calls.

    Args:
        runner: The network.
        images: uint8 RGB images of shape (N, H, W, 3).
        batch_size: The number of images per call, or None for the runner's default.

    Raises:
        DeviceMemoryError: A single image does not fit.
    """
    pending_batches = []
    start = 0
    while start < len(images):
        stop = start + min(batch_size or runner.batch_size, runner.max_batch_size)
        batch = images[start:stop]
        try:
            pending_batches.append(runner.start_batch(batch))
            start += len(batch)
        except DeviceMemoryError:
            if len(batch) == 1:
                raise
            runner.max_batch_size = len(batch) // 2
            logger.warning(
                "The device ran out of memory: continuing in batches of %d.", runner.max_batch_size
            )

    def wait_for_outputs() -> list[np.ndarray]:
        batch_outputs = [wait_for_batch() for wait_for_batch in pending_batches]
        # Concatenating also copies a GPU's outputs out of pinned memory, which is scarce.
        if len(batch_outputs) == 1 and not runner.is_asynchronous:
            return batch_outputs[0]
        return [np.concatenate(chunks) for chunks in zip(*batch_outputs, strict=True)]

    return wait_for_outputs
