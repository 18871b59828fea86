"""Select a GPU, and diagnose one that the framework cannot use."""

import ctypes
import functools
import os
import re
import warnings
from typing import Literal

from kinbase.distributed import get_local_rank
from kinbase.errors import ArgumentError, DeviceError, format_option
from kinbase.progress import logger

Framework = Literal["torch", "mxnet"]

# cuInit's CUDA_SUCCESS, CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE. Any other status means
# that there is a GPU with a faulty driver.
_CUDA_STATUSES_WITHOUT_FAULT = (0, 34, 100)
_AMD_DRIVER_PATH = "/dev/kfd"
_MIN_BF16_COMPUTE_CAPABILITY = 8  # Ampere
_TORCH_INSTALL_URL = "https://pytorch.org/get-started/locally/"
_NO_GPU_MESSAGE = "No GPU is visible: check `nvidia-smi` and CUDA_VISIBLE_DEVICES"


@functools.cache
def has_nvidia_gpu() -> bool:
    """Query the driver, since PyTorch takes seconds to import and its CPU build sees no GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    status = driver.cuInit(0)
    device_count = ctypes.c_int(0)
    driver.cuDeviceGetCount(ctypes.byref(device_count))
    return device_count.value > 0 or status not in _CUDA_STATUSES_WITHOUT_FAULT


@functools.cache
def select_gpu(device: str, framework: Framework) -> int | None:
    """Return the index of the GPU to use, or None for the CPU.

    Args:
        device: "cpu", "cuda:N", "cuda" for this process's local rank, or "auto", which is like
            "cuda" but falls back to the CPU.
        framework: The framework that must be able to use the GPU.

    Raises:
        ArgumentError: `device` is malformed.
        DeviceError: The requested GPU does not exist or is unusable.
    """
    if device == "cpu":
        return None
    if not (match := re.fullmatch(r"auto|cuda(?::(\d+))?", device)):
        raise ArgumentError(
            f"{format_option('device')} must be auto, cpu, cuda or cuda:N; got {device!r}."
        )
    if device == "auto" and not (has_nvidia_gpu() or os.path.exists(_AMD_DRIVER_PATH)):
        return None
    gpu_index = int(match[1] or get_local_rank())
    diagnose_gpu = _diagnose_mxnet_gpu if framework == "mxnet" else _diagnose_torch_gpu
    problem = diagnose_gpu(gpu_index)
    if problem is None:
        return gpu_index
    cpu_option = format_option("device", "cpu")
    if device != "auto":
        raise DeviceError(f"{problem}, or pass {cpu_option}.")
    if has_nvidia_gpu():
        logger.warning("%s. Falling back to the CPU; %s selects it directly.", problem, cpu_option)
    return None


def gpu_supports_bf16(gpu_index: int) -> bool:
    """Return whether the GPU has native bfloat16 arithmetic."""
    import torch

    major_version, _ = torch.cuda.get_device_capability(gpu_index)
    return major_version >= _MIN_BF16_COMPUTE_CAPABILITY


def _check_gpu_index(gpu_index: int, gpu_count: int) -> None:
    if 0 < gpu_count <= gpu_index:
        raise DeviceError(
            f"There is no GPU cuda:{gpu_index}; the last is cuda:{gpu_count - 1}. Choose another, "
            "or start fewer processes."
        )


def _diagnose_mxnet_gpu(gpu_index: int) -> str | None:
    """Return why MXNet cannot use the GPU and how to fix that, or None if it can."""
    from kinbase.backends.mxnet_runtime import import_mxnet

    gpu_count = import_mxnet().context.num_gpus()
    _check_gpu_index(gpu_index, gpu_count)
    if gpu_count:
        return None
    if not has_nvidia_gpu():
        return _NO_GPU_MESSAGE
    return (
        "This MXNet cannot use the GPU: uninstall it and run "
        "`pip install --no-deps mxnet-cu112==1.9.1`"
    )


def _diagnose_torch_gpu(gpu_index: int) -> str | None:
    """Return why PyTorch cannot use the GPU and how to fix that, or None if it can."""
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch's warnings repeat the diagnosis at length
        if not torch.cuda.is_available():
            return _diagnose_unavailable_cuda()
        _check_gpu_index(gpu_index, torch.cuda.device_count())
        try:
            torch.ones(1, device=f"cuda:{gpu_index}").item()
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            if "no kernel image" in reason:
                return (
                    f"PyTorch {torch.__version__} has no kernels for this GPU: install a build "
                    f"that supports it from {_TORCH_INSTALL_URL}"
                )
            return f"The GPU cuda:{gpu_index} does not work ({reason}): free it or choose another"
    return None


def _diagnose_unavailable_cuda() -> str:
    import torch

    if not has_nvidia_gpu():
        return _NO_GPU_MESSAGE
    if not torch.version.cuda:
        return (
            f"PyTorch {torch.__version__} is a CPU build and cannot use the GPU: install a CUDA "
            f"build from {_TORCH_INSTALL_URL}"
        )
    return (
        f"The GPU driver does not support PyTorch {torch.__version__}, which needs CUDA "
        f"{torch.version.cuda}: update the driver, or install a build for an older CUDA from "
        f"{_TORCH_INSTALL_URL}"
    )
