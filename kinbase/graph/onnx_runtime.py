"""Import ONNX Runtime and open its sessions, with logging and telemetry disabled."""

import os
from pathlib import Path
from typing import Any

_FATAL_LOG_LEVEL = 4  # errors are raised as well, so they need not be logged
_CUDA_PROVIDER = "CUDAExecutionProvider"


def import_onnx_runtime() -> Any:
    """Return the `onnxruntime` module, with its telemetry disabled."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import time on Linux and macOS
    # `onnx` writes its newest opset by default, which ONNX Runtime may not have released yet.
    os.environ.setdefault("ALLOW_RELEASED_ONNX_OPSET_ONLY", "0")
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # for Windows
    return onnxruntime


def open_session(model: Path | bytes, use_gpu: bool = False, optimize: bool = True) -> Any:
    """Return an `InferenceSession`.

    Args:
        model: An ONNX file or a serialised model.
        use_gpu: Whether to prefer CUDA, if ONNX Runtime's CUDA build is installed.
        optimize: Whether to fuse operators. Without that, the session opens faster, and computes
            each node as the model states it.
    """
    onnxruntime = import_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_LOG_LEVEL
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    # Spinning threads would compete with image decoding and embedding for the cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[Any] = ["CPUExecutionProvider"]
    if use_gpu and _CUDA_PROVIDER in onnxruntime.get_available_providers():
        providers.insert(0, (_CUDA_PROVIDER, {"use_tf32": "0"}))
    return onnxruntime.InferenceSession(model, options, providers)
