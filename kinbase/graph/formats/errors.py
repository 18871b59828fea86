"""The error that every format raises for a file that it cannot parse."""

from pathlib import Path

from kinbase.errors import CorruptModelError


def make_unreadable_error(path: Path, expected_format: str) -> CorruptModelError:
    """Return the error for a file that is not `expected_format`, such as "an ONNX file".

    The message does not suggest a new download: the file may be intact and of another format.
    """
    return CorruptModelError(
        f"{path} is not {expected_format}, or is truncated: pass a complete model directory, "
        ".onnx, .pth or .safetensors file, or MXNet checkpoint, with its original suffix."
    )
