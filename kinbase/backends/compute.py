"""The requested engine, device and precision, and the resolution of "auto" on this machine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from kinbase.backends import gpus, openvino_runtime
from kinbase.errors import ArgumentError, DeviceError, format_option

Engine = Literal["auto", "openvino", "torch", "mxnet"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
_ENGINE_DISPLAY_NAMES = {"openvino": "OpenVINO", "torch": "PyTorch", "mxnet": "MXNet"}


@dataclass(frozen=True)
class ComputeConfig:
    """Where and how to run a network. "auto" stands for the fastest available choice.

    Attributes:
        engine: The library that runs it.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: The number format of its arithmetic.
    """

    engine: Engine = "auto"
    device: str = "auto"
    precision: Precision = "auto"

    def __post_init__(self) -> None:
        _check_choice("engine", self.engine, get_args(Engine))
        _check_choice("precision", self.precision, get_args(Precision))
        if self.precision == "int8" and self.engine not in ("auto", "openvino"):
            raise ArgumentError(
                f"{format_option('precision', 'int8')} runs only on OpenVINO: "
                f"remove {format_option('engine', self.engine)}."
            )

    def __str__(self) -> str:
        engine_name = _ENGINE_DISPLAY_NAMES.get(self.engine, self.engine)
        return f"{engine_name} on {self.device}, in {self.precision}"

    def to_dict(self) -> dict[str, str]:
        """Return the fields under the keys that a model's provenance and cache keys use."""
        return {"engine": self.engine, "device": self.device, "precision": self.precision}

    @property
    def framework(self) -> gpus.Framework:
        """The training framework. OpenVINO only runs inference, and matches PyTorch's results."""
        return "mxnet" if self.engine == "mxnet" else "torch"

    def select_gpu(self) -> int | None:
        """Return the index of the GPU that the framework uses, or None for the CPU."""
        return gpus.select_gpu(self.device, self.framework)

    def resolve_auto_settings(self, training: bool = False) -> ComputeConfig:
        """Return a configuration without "auto". On a CPU, this does not import PyTorch.

        Args:
            training: Whether the engine must compute gradients, which excludes OpenVINO.

        Raises:
            DeviceError: This machine cannot run the requested combination.
        """
        if not training and (self.engine == "openvino" or self.precision == "int8"):
            return self._resolve_for_openvino()
        gpu_index = self.select_gpu()
        device = "cpu" if gpu_index is None else f"cuda:{gpu_index}"
        if self.engine == "mxnet":
            return self._resolve_for_mxnet(device)
        if gpu_index is not None:
            return ComputeConfig("torch", device, self._resolve_gpu_precision(gpu_index))
        precision = self._resolve_cpu_precision()
        needs_torch = training or self.engine == "torch" or self._needs_bf16_emulation()
        return ComputeConfig("torch" if needs_torch else "openvino", device, precision)

    def _resolve_for_openvino(self) -> ComputeConfig:
        if self.device not in ("auto", "cpu"):
            raise DeviceError(
                f"OpenVINO runs {self.precision} only on the CPU, not on {self.device}: remove "
                f"{format_option('engine')}, {format_option('precision')} or "
                f"{format_option('device')}."
            )
        if self._needs_bf16_emulation():
            raise DeviceError(
                f"OpenVINO cannot run bf16 on this CPU: remove {format_option('engine')} or "
                f"{format_option('precision')}."
            )
        return ComputeConfig("openvino", "cpu", self._resolve_cpu_precision())

    def _resolve_for_mxnet(self, device: str) -> ComputeConfig:
        if self.precision not in ("auto", "fp32"):
            raise DeviceError(
                f"{format_option('engine', 'mxnet')} runs only in fp32: "
                f"remove {format_option('precision', self.precision)}."
            )
        return ComputeConfig("mxnet", device, "fp32")

    def _resolve_gpu_precision(self, gpu_index: int) -> Precision:
        if self.precision != "auto":
            return self.precision
        return "bf16" if gpus.gpu_supports_bf16(gpu_index) else "fp16"

    def _resolve_cpu_precision(self) -> Precision:
        if self.precision == "fp16":
            raise DeviceError(
                "fp16 is for a GPU, and is far slower on a CPU: "
                f"remove {format_option('precision', 'fp16')}."
            )
        if self.precision != "auto":
            return self.precision
        return "bf16" if openvino_runtime.cpu_supports_bf16() else "fp32"

    def _needs_bf16_emulation(self) -> bool:
        return self.precision == "bf16" and not openvino_runtime.cpu_supports_bf16()


def _check_choice(option_name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ArgumentError(
            f"{format_option(option_name)} must be one of {', '.join(choices)}; got {value!r}."
        )
