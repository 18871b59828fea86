"""The selection of the engine, the device and the precision. GPUs are simulated."""

import logging

import pytest
import torch

from kinbase.backends import gpus, openvino_runtime
from kinbase.backends.compute import ComputeConfig
from kinbase.backends.torch_device import create_device_context
from kinbase.errors import DeviceError
from kinbase.graph.formats.torch_modules import TracedModule


@pytest.fixture
def simulated_gpu(monkeypatch):
    """Make the driver and PyTorch report one working Ampere GPU."""
    gpus.select_gpu.cache_clear()
    monkeypatch.setattr(gpus, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu_index: (8, 0))
    monkeypatch.setattr(torch, "ones", lambda *size, device: torch.zeros(1))
    yield
    gpus.select_gpu.cache_clear()


@pytest.mark.parametrize(
    ("supports_bf16", "options", "training", "expected"),
    [
        (True, {}, False, "OpenVINO on cpu, in bf16"),
        (False, {}, False, "OpenVINO on cpu, in fp32"),
        (False, {}, True, "PyTorch on cpu, in fp32"),
        (False, {"precision": "bf16"}, False, "PyTorch on cpu, in bf16"),
        (True, {"precision": "int8"}, False, "OpenVINO on cpu, in int8"),
        (True, {"engine": "mxnet"}, True, "MXNet on cpu, in fp32"),
    ],
)
def test_auto_settings_depend_on_cpu(monkeypatch, supports_bf16, options, training, expected):
    monkeypatch.setattr(openvino_runtime, "cpu_supports_bf16", lambda: supports_bf16)
    assert str(ComputeConfig(device="cpu", **options).resolve_auto_settings(training)) == expected


def test_ampere_gpu_defaults_to_bf16(simulated_gpu):
    assert ComputeConfig().resolve_auto_settings() == ComputeConfig("torch", "cuda:0", "bf16")


def test_turing_gpu_defaults_to_fp16(simulated_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu_index: (7, 5))
    assert ComputeConfig().resolve_auto_settings().precision == "fp16"


def test_fp32_on_gpu_disables_tf32(simulated_gpu):
    operator_backends = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    with torch.backends.flags(fp32_precision="tf32"):
        for backend in operator_backends:
            backend.fp32_precision = "tf32"  # monkeypatch cannot undo this attribute
        create_device_context(ComputeConfig(precision="fp32"))
        assert [backend.fp32_precision for backend in operator_backends] == ["ieee", "ieee"]


def test_module_can_be_traced_after_fp32_on_gpu(simulated_gpu, monkeypatch):
    create_device_context(ComputeConfig(precision="fp32"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert TracedModule(torch.nn.Flatten(), "flatten").sha256


def test_cpu_device_ignores_gpu(simulated_gpu):
    assert ComputeConfig(device="cpu").select_gpu() is None


def test_missing_gpu_index_is_rejected(simulated_gpu):
    with pytest.raises(DeviceError, match="cuda:1"):
        ComputeConfig(device="cuda:1").resolve_auto_settings()


def raise_missing_kernel_error(*size, device):
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device")


# The replaced attributes of `torch` for each fault, by the diagnosis that it must get.
GPU_FAULTS = {
    "CPU build": {"cuda.is_available": lambda: False, "version.cuda": None},
    "update the driver": {"cuda.is_available": lambda: False},
    "no kernels for this GPU": {"ones": raise_missing_kernel_error},
}


@pytest.fixture(params=GPU_FAULTS)
def expected_diagnosis(request, simulated_gpu, monkeypatch):
    for attribute, value in GPU_FAULTS[request.param].items():
        monkeypatch.setattr(f"torch.{attribute}", value)
    return request.param


def test_unusable_gpu_falls_back_to_cpu_with_diagnosis(expected_diagnosis, caplog):
    assert ComputeConfig().resolve_auto_settings().device == "cpu"
    [record] = caplog.records
    assert record.levelno == logging.WARNING
    assert expected_diagnosis in record.getMessage()


def test_unusable_gpu_is_an_error_if_requested(expected_diagnosis):
    with pytest.raises(DeviceError, match=expected_diagnosis):
        ComputeConfig(device="cuda").resolve_auto_settings()
