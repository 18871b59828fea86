"""Configure PyTorch's device and precision, and translate its out-of-memory errors."""

import ctypes
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kinbase.backends.compute import ComputeConfig
from kinbase.errors import DeviceMemoryError, format_option
from kinbase.graph.preprocessing import Preprocessing

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Only the GPU allocator raises OutOfMemoryError. cuDNN and the CPU allocator raise RuntimeError.
_OUT_OF_MEMORY_MESSAGES = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "ALLOC_FAILED",
)
# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@dataclass(frozen=True)
class DeviceContext:
    """A device, and the dtype of its mixed-precision arithmetic."""

    device: torch.device
    dtype: torch.dtype

    def autocast(self) -> AbstractContextManager[object]:
        """Return the context manager for a forward pass."""
        is_mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if is_mixed else None, enabled=is_mixed)

    def upload_array(self, array: np.ndarray) -> Tensor:
        """Return `array` on the device. A GPU copies it from pinned memory, asynchronously."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":
            pinned_tensor = torch.empty_like(tensor, pin_memory=True)
            np.copyto(pinned_tensor.numpy(), array)  # PyTorch's copy would occupy every core
            tensor = pinned_tensor
        return tensor.to(self.device, non_blocking=True)

    def transfer_images(self, images: np.ndarray) -> Tensor:
        """Return uint8 (N, H, W, 3) images as a channels-last float (N, 3, H, W) device tensor."""
        return convert_images(self.upload_array(images))


class PixelNormalizer:
    """`Preprocessing.normalize_pixels` with its constants already on `device`."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        self._preprocessing = preprocessing
        constants = [preprocessing.mean, preprocessing.std]
        self._constants = torch.tensor(constants, dtype=torch.float32, device=device)

    def __call__(self, pixels: Tensor) -> Tensor:
        if self._preprocessing.bgr:
            pixels = pixels.flip(1)
        if not self._preprocessing.is_per_channel:
            return replace(self._preprocessing, bgr=False).normalize_pixels(pixels)
        mean, std = self._constants[..., None, None]
        return (pixels - mean) / std


def convert_images(images: Tensor) -> Tensor:
    """Return (N, H, W, C) images as a channels-last float (N, C, H, W) tensor."""
    return images.permute(0, 3, 1, 2).float()


def start_download(tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
    """Start to copy a GPU's `tensors` to pinned memory, and return a function that waits for them.

    The arrays of CPU tensors share their memory.
    """
    gpus = [tensor.device for tensor in tensors if tensor.is_cuda]
    host_tensors = [
        tensor.detach().contiguous().to("cpu", non_blocking=True) if tensor.is_cuda else tensor
        for tensor in tensors
    ]
    event = torch.cuda.current_stream(gpus[0]).record_event() if gpus else None

    def wait_for_arrays() -> list[np.ndarray]:
        if event is not None:
            event.synchronize()
        return [tensor.numpy(force=True) for tensor in host_tensors]

    return wait_for_arrays


def create_device_context(compute: ComputeConfig) -> DeviceContext:
    """Resolve `compute` for PyTorch, and apply the process-wide settings that it needs."""
    compute = compute.resolve_auto_settings(training=True)
    if compute.device == "cpu":
        _retain_freed_memory()
    else:
        _select_deterministic_kernels()
        if compute.precision == "fp32":
            _disable_tf32()
    return DeviceContext(torch.device(compute.device), _DTYPES[compute.precision])


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether PyTorch raised `error` because an allocation failed."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)


def make_memory_error() -> DeviceMemoryError:
    """Return the error that replaces PyTorch's out-of-memory errors."""
    return DeviceMemoryError(f"The device ran out of memory: lower {format_option('batch_size')}.")


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Raise `DeviceMemoryError` if PyTorch runs out of memory inside the block."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise make_memory_error() from None
        raise


def _retain_freed_memory() -> None:
    """Stop glibc from returning each activation's pages to the kernel, and faulting them back."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _select_deterministic_kernels() -> None:
    """Make a GPU's results repeatable. cuDNN's autotuner chooses kernels by their timings."""
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True


def _disable_tf32() -> None:
    """Make a GPU compute in true fp32. TF32 has only ten mantissa bits."""
    cudnn: Any = torch.backends.cudnn
    # `torch.export` reads this older flag, and fails unless both cuDNN operators agree with it.
    cudnn.allow_tf32 = False
    # A per-operator setting overrides any that the caller made for a whole backend.
    for operator in (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul):
        operator.fp32_precision = "ieee"
