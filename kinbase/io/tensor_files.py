"""Write a safetensors file without copying its arrays, and without blocking other threads.

The library's `save` holds the interpreter lock while it copies them, which would idle a GPU during
a background checkpoint. Its `save_file` uses a temporary file that a killed run would leave behind.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from kinbase.io.atomic import replace_atomically

_HEADER_ALIGNMENT = 8


def write_tensor_file(
    path: Path, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]
) -> None:
    """Replace `path` atomically. `arrays` have boolean, integer or floating-point types."""
    names = sorted(arrays, key=lambda name: -arrays[name].itemsize)  # which aligns every array
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    offset = 0
    for name in names:
        array = arrays[name]
        kind = array.dtype.kind
        header[name] = {
            "dtype": "BOOL" if kind == "b" else f"{kind.upper()}{8 * array.itemsize}",
            "shape": array.shape,
            "data_offsets": [offset, offset + array.nbytes],
        }
        offset += array.nbytes
    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-len(header_bytes) % _HEADER_ALIGNMENT)
    with replace_atomically(path) as partial_path, partial_path.open("wb") as file:
        file.write(len(header_bytes).to_bytes(8, "little") + header_bytes)
        for name in names:
            array = arrays[name]
            file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
