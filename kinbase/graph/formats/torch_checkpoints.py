"""Read the tensors of a `torch.save` file, in the zip or the pre-1.6 format, without PyTorch.

The file's pickle can call nothing but the constructors in this module. Every other class or
function that it names becomes an inert placeholder, so nothing is imported and no code runs.
"""

import io
import pickle
import pickletools
import zipfile
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from kinbase.errors import CorruptModelError, KinbaseError, UnsupportedModelError

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_LEGACY_HEADER_BYTES = 32  # the magic number lies within these in every pickle protocol
_MAX_UNPACKED_BYTES = 2 << 30
_MAX_NESTING_DEPTH = 4
_STORAGE_DTYPES = {
    "DoubleStorage": "f8",
    "FloatStorage": "f4",
    "HalfStorage": "f2",
    "BFloat16Storage": "u2",  # NumPy has no bfloat16; these are the high bits of a float32
    "LongStorage": "i8",
    "IntStorage": "i4",
    "ShortStorage": "i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "u1",
}


class _Placeholder(dict[Any, Any]):
    """Replaces an object of an unknown class. It keeps dictionary items and discards the rest."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        super().__init__()

    def __call__(self, *arguments: object) -> "_Placeholder":
        return _Placeholder()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def _discard(self, value: object) -> None:
        pass

    __setstate__ = append = extend = add = _discard


class _OrderedDict(dict[Any, Any]):
    """A state dict. Its `_metadata` attribute is discarded."""

    def __setstate__(self, state: object) -> None:
        pass


class _Storage(NamedTuple):
    type_name: str
    key: str
    byte_offset: int


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _rebuild_tensor(storage: Any, offset: Any, shape: Any, strides: Any, *_: object) -> object:
    if not isinstance(storage, _Storage):
        return _Placeholder()
    return _Tensor(storage, offset, tuple(shape), tuple(strides))


def _rebuild_parameter(tensor: object, *_: object) -> object:
    return tensor


_CONSTRUCTORS: dict[str, Callable[..., object]] = {
    "collections.OrderedDict": _OrderedDict,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": _rebuild_parameter,
    "torch._utils._rebuild_parameter_with_state": _rebuild_parameter,
}


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads the next pickle of a stream, with tensors as references to their storages."""

    def __init__(self, stream: IO[bytes]) -> None:
        # Python 2 wrote binary data as strings, which only Latin-1 always decodes.
        super().__init__(io.BytesIO(_read_pickle_bytes(stream)), encoding="latin-1")
        self.item_sizes: dict[str, int] = {}
        self.placeholder_classes: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}"
        if module in ("torch", "torch.cuda") and name in _STORAGE_DTYPES:
            return name
        if qualified_name in _CONSTRUCTORS:
            # A pickle can set attributes on what it is given, so it gets a disposable wrapper.
            return partial(_CONSTRUCTORS[qualified_name])
        if qualified_name not in self.placeholder_classes:
            self.placeholder_classes[qualified_name] = type("Placeholder", (_Placeholder,), {})
        return self.placeholder_classes[qualified_name]

    def persistent_load(self, reference: Any) -> object:
        kind, type_name, key, *_ = reference
        if kind == "module":  # the class of a pickled `nn.Module`, with its source text
            return type_name
        if not isinstance(type_name, str):
            return _Placeholder()
        item_size = np.dtype(_STORAGE_DTYPES[type_name]).itemsize
        self.item_sizes.setdefault(key, item_size)
        view = reference[5] if len(reference) > 5 else None  # (key, offset, size), before 0.4
        return _Storage(type_name, key, view[1] * item_size if view else 0)


def _read_pickle_bytes(stream: IO[bytes]) -> bytes:
    """Return the next pickle, having checked the sizes that the unpickler would allocate."""
    start = stream.tell()
    for index, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if opcode.name.endswith("PUT") and int(argument or 0) > index:
            raise ValueError("a memo index exceeds the number of objects")
    size = stream.tell() - start
    stream.seek(start)
    return stream.read(size)


@dataclass(frozen=True)
class TorchCheckpoint:
    """The contents of a `torch.save` file.

    Attributes:
        path: The file.
        state_dicts: Each dictionary that contains tensors, by the keys that lead to it, joined
            with dots. The top level is "".
        skipped_globals: The classes and functions that the file names, which were not loaded.
    """

    path: Path
    state_dicts: dict[str, dict[str, _Tensor]]
    skipped_globals: list[str]
    _storages: dict[str, bytes]
    _byte_order: str

    def read_arrays(self, location: str) -> dict[str, np.ndarray]:
        """Return the tensors of `state_dicts[location]` as float32 arrays."""
        tensors = self.state_dicts[location]
        try:
            views = {name: self._get_view(tensor) for name, tensor in tensors.items()}
            if sum(view.nbytes for view in views.values()) > _MAX_UNPACKED_BYTES:
                raise ValueError("its tensors exceed the size limit for a model")
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise _make_corruption_error(self.path, error) from error
        return {name: _to_float32(view) for name, view in views.items()}

    def _get_view(self, tensor: _Tensor) -> np.ndarray:
        storage = tensor.storage
        dtype = np.dtype(self._byte_order + _STORAGE_DTYPES[storage.type_name])
        content = self._storages[storage.key]
        layout = (tensor.offset, *tensor.shape, *tensor.strides)
        if not all(type(value) is int and value >= 0 for value in layout):
            raise ValueError("a tensor has an invalid offset, size or stride")
        if 0 in tensor.shape:
            return np.empty(tensor.shape, dtype)
        start = storage.byte_offset + tensor.offset * dtype.itemsize
        strides = [stride * dtype.itemsize for stride in tensor.strides]
        extent = sum((size - 1) * step for size, step in zip(tensor.shape, strides, strict=True))
        if not 0 <= start <= len(content) - extent - dtype.itemsize:
            raise ValueError("a tensor extends beyond its storage")
        return np.ndarray(tensor.shape, dtype, content, start, strides)


def _to_float32(array: np.ndarray) -> np.ndarray:
    if array.dtype.str[1:] == _STORAGE_DTYPES["BFloat16Storage"]:
        bits = array.astype(np.uint32, order="C")
        bits <<= 16
        return bits.view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(np.float32, order="C")


def read_torch_checkpoint(path: Path) -> TorchCheckpoint | None:
    """Parse a `torch.save` file. Return None for a file in any other format."""
    with path.open("rb") as file:
        header = file.read(_LEGACY_HEADER_BYTES)
    try:
        if header.startswith(b"PK\x03\x04"):
            return _read_zip_format(path)
        if _LEGACY_MAGIC_NUMBER.to_bytes(10, "little") in header:
            return _read_legacy_format(path)
    except KinbaseError:
        raise
    except Exception as error:  # a damaged pickle or archive can raise nearly any class
        raise _make_corruption_error(path, error) from error
    return None


def _read_zip_format(path: Path) -> TorchCheckpoint | None:
    with zipfile.ZipFile(path) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "constants.pkl" in members:
            raise UnsupportedModelError(
                f"{path} is a TorchScript archive, which contains code: save its `state_dict()`, "
                "or export it to ONNX."
            )
        if "data.pkl" not in members:
            return None
        if sum(info.file_size for info in members.values()) > _MAX_UNPACKED_BYTES:
            raise ValueError("its unpacked size exceeds the limit for a model")
        unpickler = _RestrictedUnpickler(io.BytesIO(archive.read(members["data.pkl"])))
        state_dicts = _find_state_dicts(unpickler.load())
        storages = {key: archive.read(members[f"data/{key}"]) for key in unpickler.item_sizes}
        is_big_endian = "byteorder" in members and archive.read(members["byteorder"]) == b"big"
    byte_order = ">" if is_big_endian else "<"
    return TorchCheckpoint(
        path, state_dicts, list(unpickler.placeholder_classes), storages, byte_order
    )


def _read_legacy_format(path: Path) -> TorchCheckpoint:
    """Read three header pickles, the object, the storage keys, and then each storage."""
    stream = io.BytesIO(path.read_bytes())
    for _ in range(3):
        _read_pickle_bytes(stream)
    unpickler = _RestrictedUnpickler(stream)
    state_dicts = _find_state_dicts(unpickler.load())
    storages = {}
    for key in _RestrictedUnpickler(stream).load():
        header = stream.read(8)
        byte_count = int.from_bytes(header, "little") * unpickler.item_sizes[key]
        storages[key] = stream.read(byte_count)
        if len(header) < 8 or len(storages[key]) < byte_count:
            raise ValueError("it ends inside a tensor")
    return TorchCheckpoint(path, state_dicts, list(unpickler.placeholder_classes), storages, "<")


def _find_state_dicts(root: object) -> dict[str, dict[str, _Tensor]]:
    state_dicts = {}
    visited_ids = set()
    queue: deque[tuple[tuple[str, ...], object]] = deque([((), root)])
    while queue:
        keys, value = queue.popleft()
        if not isinstance(value, dict) or id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        items = [(key, item) for key, item in value.items() if isinstance(key, str)]
        if tensors := {key: item for key, item in items if isinstance(item, _Tensor)}:
            state_dicts[".".join(keys)] = tensors
        if len(keys) < _MAX_NESTING_DEPTH:
            queue.extend(((*keys, key), item) for key, item in items)
    return state_dicts


def _make_corruption_error(path: Path, cause: Exception) -> CorruptModelError:
    reason = str(cause).partition("\n")[0][:100] or type(cause).__name__
    return CorruptModelError(
        f"{path} is truncated or damaged ({reason}): copy or download it again."
    )
