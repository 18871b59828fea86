"""Replay a function's kernels as one CUDA graph, so that a GPU does not wait for Python."""

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kinbase.progress import logger

type TensorFunction = Callable[..., list[Tensor]]

_WARMUP_CALLS = 2  # eager calls with each shape, which select and compile the kernels
_MAX_GRAPH_COUNT = 8


class _CapturedCall(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for static_input, tensor in zip(self.inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self.graph.replay()
        return [output.clone() for output in self.outputs]


class CapturedFunction:
    """Calls a function of tensors, and captures it for each set of input shapes that recurs.

    The function runs eagerly on a CPU, and if its capture fails. A replay repeats only the
    function's kernels. So the function must depend on no Python state that changes between calls,
    and must update other tensors in place.

    Args:
        function: Takes tensors of one device, and returns a list of tensors.
        description: Names the function in the message about a failed capture.
    """

    def __init__(self, function: TensorFunction, description: str) -> None:
        self._function = function
        self._description = description
        self._call_counts: Counter[Hashable] = Counter()
        self._captured_calls: dict[Hashable, _CapturedCall] = {}
        self._has_failed = False

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if self._has_failed or not inputs[0].is_cuda:
            return self._function(*inputs)
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        self._call_counts[shapes] += 1
        is_warm = self._call_counts[shapes] == _WARMUP_CALLS + 1
        with torch.cuda.device(inputs[0].device):
            if is_warm and len(self._captured_calls) < _MAX_GRAPH_COUNT:
                self._try_capture(shapes, inputs)
            if captured_call := self._captured_calls.get(shapes):
                return captured_call.replay(inputs)
            return self._function(*inputs)

    def _try_capture(self, shapes: Hashable, inputs: Sequence[Tensor]) -> None:
        """Record the function's kernels. None of them runs, so a failure changes no tensor."""
        # The graphs can share their memory, because each replay copies its outputs at once.
        memory_pool = next((call.graph.pool() for call in self._captured_calls.values()), None)
        graph = torch.cuda.CUDAGraph()
        try:
            static_inputs = [tensor.clone() for tensor in inputs]
            with _capture_graph(graph, memory_pool), _forbid_synchronization():
                outputs = self._function(*static_inputs)
        except Exception as error:  # the eager call raises any error that capturing did not cause
            self._has_failed = True
            _reset_capture_state()
            reason = str(error).partition("\n")[0]
            logger.info("Running %s without a CUDA graph: %s", self._description, reason)
            return
        self._captured_calls[shapes] = _CapturedCall(graph, static_inputs, outputs)


@contextmanager
def _capture_graph(graph: torch.cuda.CUDAGraph, memory_pool: Any = None) -> Iterator[None]:
    """Like `torch.cuda.graph`, which leaves its own stream current if the capture fails."""
    gc.collect()  # destroying an unused graph during a capture would invalidate it
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # a graph cannot reuse the memory that eager calls have cached
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(memory_pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            with warnings.catch_warnings(action="ignore"):  # about an empty graph
                graph.capture_end()


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Make PyTorch raise before a synchronisation, which would invalidate the whole stream."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls the feature a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def _reset_capture_state() -> None:
    """Complete an empty capture: an invalidated one leaves the random generator unusable."""
    with suppress(RuntimeError), _capture_graph(torch.cuda.CUDAGraph()):
        pass
