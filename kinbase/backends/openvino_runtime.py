"""Import OpenVINO without its telemetry, and query the CPU through it."""

import functools
import importlib
import sys
from typing import Any

_CONVERTER_MODULE = "openvino.tools.ovc"


@functools.cache
def import_openvino() -> Any:
    """Return the `openvino` module.

    Importing its model converter reports to Google Analytics, and `openvino` imports the converter
    unless that fails. So that import is made to fail here, and is deferred until the caller's own
    code accesses `openvino.convert_model`.
    """
    is_blocked = sys.modules.setdefault(_CONVERTER_MODULE, None) is None  # type: ignore[arg-type]
    try:
        module = importlib.import_module("openvino")
    finally:
        if is_blocked:
            del sys.modules[_CONVERTER_MODULE]
    vars(module).setdefault("__getattr__", _get_deferred_attribute)
    return module


@functools.cache
def get_core() -> Any:
    """Return the process's only `openvino.Core`."""
    return import_openvino().Core()


@functools.cache
def cpu_supports_bf16() -> bool:
    """Return whether bf16 is OpenVINO's default here. Some CPUs convert to it but are no faster."""
    default_precision = get_core().get_property("CPU", "INFERENCE_PRECISION_HINT")
    return bool(default_precision == import_openvino().Type.bf16)


def _get_deferred_attribute(name: str) -> Any:
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return importlib.import_module(_CONVERTER_MODULE).convert_model
