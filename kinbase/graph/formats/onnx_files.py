"""Read an ONNX file and its external data files. `onnx` is imported only to parse one."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from kinbase.errors import CorruptModelError, UnsupportedModelError
from kinbase.graph.formats.errors import make_unreadable_error
from kinbase.io.paths import memory_map_file

if TYPE_CHECKING:
    import onnx

# The protobuf encoding of the key that names an external data file.
_SERIALIZED_LOCATION_KEY = b"\n\x08location\x12"


def list_external_data_files(path: Path) -> list[Path]:
    """Return the sorted paths of the files in which the ONNX file `path` stores weights."""
    # Parsing takes longer than a whole cached run, so a byte search rules it out first.
    with memory_map_file(path) as content:
        if content.find(_SERIALIZED_LOCATION_KEY) < 0:
            return []
    tensors = _find_external_tensors(_parse_model(path))
    return sorted({_resolve_data_file(path, tensor) for tensor in tensors})


def read_onnx_model(path: Path) -> onnx.ModelProto:
    """Return the model in `path`, with its external data loaded.

    Raises:
        CorruptModelError: The file or one of its data files is truncated or missing.
        UnsupportedModelError: A data file is outside the model's directory.
    """
    from onnx.external_data_helper import ExternalDataInfo

    model = _parse_model(path)
    for tensor in _find_external_tensors(model):
        data_path = _resolve_data_file(path, tensor)
        with memory_map_file(data_path) as content:
            extent = ExternalDataInfo(tensor)
            start = extent.offset or 0
            stop = start + extent.length if extent.length else len(content)
            if stop > len(content):
                raise CorruptModelError(f"{data_path} is truncated: copy it again.")
            tensor.raw_data = content[start:stop]
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return model


def _parse_model(path: Path) -> onnx.ModelProto:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise make_unreadable_error(path, "an ONNX file") from None
    if not model.graph.node or not model.opset_import:
        raise make_unreadable_error(path, "an ONNX file")
    return model


def _find_external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    attribute_tensors = [attribute.t for node in model.graph.node for attribute in node.attribute]
    tensors = [*model.graph.initializer, *attribute_tensors]
    return [tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL]


def _resolve_data_file(model_path: Path, tensor: onnx.TensorProto) -> Path:
    """Return the tensor's data file. An untrusted model must not read from other directories."""
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    data_path = model_path.parent / location
    # In a model hub's cache, both files are symbolic links into one other directory.
    allowed_directories = (model_path.parent.resolve(), model_path.resolve().parent)
    if len(Path(location).parts) != 1 or data_path.resolve().parent not in allowed_directories:
        raise UnsupportedModelError(
            f"{model_path} stores weights in {location!r}: only a file in the same directory "
            "may be read."
        )
    if not data_path.is_file():
        raise CorruptModelError(
            f"{model_path} stores its weights in {location}, which is missing: put that file in "
            "the same directory."
        )
    return data_path
