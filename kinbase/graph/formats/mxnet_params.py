"""Read and write MXNet's `.params` format, without MXNet."""

import io
import math
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from kinbase.errors import CorruptModelError

_FILE_MAGIC = 0x112
# An array starts with one of these or, before MXNet 0.11, with its number of dimensions.
_ARRAY_MAGIC_V1 = 0xF993FAC8
_ARRAY_MAGIC_V2 = 0xF993FAC9
_ARRAY_MAGIC_V3 = 0xF993FACA
_DENSE_STORAGE = 0
_CPU_DEVICE_TYPE = 1
_DTYPES = ("<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8")  # indexed by MXNet's type flag
_MAX_DIMENSIONS = 32


def read_params(path: Path) -> dict[str, np.ndarray]:
    """Return the file's arrays as float32, by name without the `arg:` or `aux:` prefix.

    Raises:
        CorruptModelError: The file is truncated, damaged or not a checkpoint.
    """
    with path.open("rb") as file:
        reader = _ParamsReader(file, path)
        magic, _reserved = reader.read_integers("Q", 2)
        if magic != _FILE_MAGIC:
            raise CorruptModelError(f"{path} is not an MXNet .params file.")
        arrays = [reader.read_array() for _ in range(reader.read_integer("Q"))]
        names = [reader.read_string() for _ in range(reader.read_integer("Q"))]
    if len(names) != len(arrays):
        raise CorruptModelError(f"{path} does not name its arrays, so it is not a checkpoint.")
    return {
        name.removeprefix("arg:").removeprefix("aux:"): array
        for name, array in zip(names, arrays, strict=True)
    }


def serialize_params(arrays: dict[str, np.ndarray]) -> bytes:
    """Return the content of a `.params` file with `arrays` as float32."""
    buffer = io.BytesIO()
    buffer.write(struct.pack("<3Q", _FILE_MAGIC, 0, len(arrays)))
    for array in arrays.values():
        buffer.write(struct.pack("<3I", _ARRAY_MAGIC_V2, _DENSE_STORAGE, array.ndim))
        buffer.write(struct.pack(f"<{array.ndim}q", *array.shape))
        buffer.write(struct.pack("<3I", _CPU_DEVICE_TYPE, 0, _DTYPES.index("<f4")))
        buffer.write(array.astype("<f4").tobytes())
    buffer.write(struct.pack("<Q", len(arrays)))
    for encoded_name in map(str.encode, arrays):
        buffer.write(struct.pack("<Q", len(encoded_name)) + encoded_name)
    return buffer.getvalue()


class _ParamsReader:
    """Reads little-endian fields, and checks each length against the size of the file."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._file_size = path.stat().st_size

    def read_bytes(self, byte_count: int) -> bytes:
        if not 0 <= byte_count <= self._file_size - self._file.tell():
            raise CorruptModelError(f"{self._path} is truncated or damaged: download it again.")
        return self._file.read(byte_count)

    def read_integers(self, format_code: str, count: int) -> tuple[int, ...]:
        struct_format = f"<{count}{format_code}"
        return struct.unpack(struct_format, self.read_bytes(struct.calcsize(struct_format)))

    def read_integer(self, format_code: str) -> int:
        return self.read_integers(format_code, 1)[0]

    def read_string(self) -> str:
        return self.read_bytes(self.read_integer("Q")).decode(errors="replace")

    def read_array(self) -> np.ndarray:
        shape = self._read_shape()
        _device_type, _device_id, type_flag = self.read_integers("I", 3)
        if type_flag >= len(_DTYPES):
            raise CorruptModelError(
                f"{self._path} is damaged, or has an array of the unknown type {type_flag}."
            )
        if min(shape) <= 0:
            raise CorruptModelError(f"{self._path} is damaged: an array has the shape {shape}.")
        dtype = np.dtype(_DTYPES[type_flag])
        values = np.frombuffer(self.read_bytes(math.prod(shape) * dtype.itemsize), dtype)
        return values.reshape(shape).astype(np.float32, copy=False)

    def _read_shape(self) -> tuple[int, ...]:
        first_field = self.read_integer("I")
        has_storage_type = first_field in (_ARRAY_MAGIC_V2, _ARRAY_MAGIC_V3)
        if has_storage_type and self.read_integer("i") != _DENSE_STORAGE:
            raise CorruptModelError(f"{self._path} is damaged, or has a sparse array.")
        has_magic = has_storage_type or first_field == _ARRAY_MAGIC_V1
        dimension_count = self.read_integer("I") if has_magic else first_field
        if not 0 < dimension_count <= _MAX_DIMENSIONS:
            raise CorruptModelError(
                f"{self._path} is damaged: an array has {dimension_count} dimensions."
            )
        return self.read_integers("q" if has_magic else "I", dimension_count)
