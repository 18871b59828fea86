"""Resolve a model argument (a registry name, a path or a PyTorch module) to its source."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from kinbase.cache.directories import get_home_directory
from kinbase.errors import (
    ArgumentError,
    CorruptModelError,
    LimitExceededError,
    ModelNotFoundError,
    PluginError,
    format_truncated_list,
)
from kinbase.graph.formats.onnx_files import list_external_data_files
from kinbase.graph.roles import Role, make_wrong_role_error
from kinbase.io.atomic import write_atomic
from kinbase.io.paths import PathLike
from kinbase.models.downloads import fetch_entry, get_insightface_directory, hash_network
from kinbase.models.layout import CHECKPOINT_FILE, METADATA_FILE, NETWORK_FILE
from kinbase.models.registry import MTCNN_FILE_NAMES, REGISTRY, RegistryEntry
from kinbase.plugins import import_object

if TYPE_CHECKING:
    from kinbase.graph.formats.torch_modules import TracedModule

MAX_MODEL_BYTES = 2 << 30
UNTRAINED_MODEL = "sphereface-20-untrained"
UNTRAINED_SQUARE_MODEL = "sphereface-20-108-untrained"

_SYMBOL_SUFFIX = "-symbol.json"
_PARAMS_FILE_PATTERN = re.compile(r"(?P<prefix>.+)-(?P<epoch>\d{4,})\.params")
# `module:attribute`. The module has at least two characters, so a drive letter does not match.
_IMPORT_PATH_PATTERN = re.compile(r"[A-Za-z_][\w.]+:[A-Za-z_][\w.]*")
# In a publisher's directory, the file name identifies the role of each network.
_PACK_FILE_PATTERNS: dict[Role, tuple[str, ...]] = {
    "embedder": ("w600k_*.onnx", "glintr*.onnx"),
    "detector": ("det_*.onnx", "scrfd*.onnx", MTCNN_FILE_NAMES[0]),
}


@runtime_checkable
class TorchModule(Protocol):
    """Matches a `torch.nn.Module` without importing PyTorch."""

    def named_modules(self) -> Any: ...


ModelLike = PathLike | TorchModule
InputScalings = str | Sequence[str | None] | None


@dataclass(frozen=True)
class ModelSource:
    """Where a model comes from. Exactly one of `entry`, `path` and `traced` is set.

    Attributes:
        name: The model as the user named it.
        entry: A registry entry, which is downloaded only when `files` is first read.
        path: A model directory, a weights file or an embeddings file.
        traced: A PyTorch module.
    """

    name: str
    entry: RegistryEntry | None = None
    path: Path | None = None
    traced: TracedModule | None = None

    @cached_property
    def files(self) -> tuple[Path, ...]:
        """The file with the graph, followed by any others with its weights or later stages."""
        path = fetch_entry(self.entry) if self.entry else Path(self.path or "")
        files = _list_network_files(path)
        for file in files:
            _check_network_file(file)
        _check_total_size(files)  # before an ONNX file is parsed for its external data
        if files[0].suffix.lower() == ".onnx":
            files = (*files, *list_external_data_files(files[0]))
            _check_total_size(files)
        return files

    @cached_property
    def sha256(self) -> str:
        """The hash of the network. A registry entry's is known without a download."""
        if self.traced:
            return self.traced.sha256
        if self.entry and self.entry.sha256:
            return self.entry.sha256
        return hash_network(*self.files)

    @property
    def is_mxnet(self) -> bool:
        """Whether the source is an MXNet checkpoint."""
        return not self.traced and self.files[0].name.endswith(_SYMBOL_SUFFIX)


def to_list(value: object) -> list[Any]:
    """Normalise an argument that takes None, one item or a sequence of items."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]


def get_model_name(model: ModelLike) -> str:
    """Return the model's name or path as text, or the class name of a PyTorch module."""
    return os.fspath(model) if isinstance(model, str | os.PathLike) else type(model).__name__


def resolve_model(model: ModelLike, role: Role) -> ModelSource:
    """Resolve `model` without downloading or reading its weights.

    Args:
        model: A registry name, a model directory, a weights file, an MXNet prefix, the name of
            an insightface model pack, a PyTorch module, or `module:attribute` for a module or a
            function that returns one.
        role: The role that the network must have.
    """
    name = get_model_name(model)
    if not isinstance(model, str | os.PathLike):
        return _make_module_source(model, name)

    path = Path(model).expanduser()
    if isinstance(model, str) and (entry := REGISTRY.get(name)):
        if path.exists():
            raise ArgumentError(
                f"{name} is both a registry name and an existing path: write ./{name} for the "
                "path, or rename it."
            )
        if entry.role != role:
            raise make_wrong_role_error(name, entry.role)
        return ModelSource(name, entry=entry)
    is_untrained = model in (UNTRAINED_MODEL, UNTRAINED_SQUARE_MODEL)
    if is_untrained and role == "embedder" and not path.exists():
        return ModelSource(name, path=_create_untrained_weights(name))

    candidates = [path, Path(f"{path}{_SYMBOL_SUFFIX}")]
    if len(path.parts) == 1 and not name.startswith("."):
        candidates.append(get_insightface_directory() / name)
    for candidate in candidates:
        if name and candidate.exists():
            model_path = _find_in_directory(candidate, role) if candidate.is_dir() else candidate
            return ModelSource(name, path=model_path)

    if role == "embedder" and _IMPORT_PATH_PATTERN.fullmatch(name):
        return _make_module_source(_import_network(name), name)
    registry_names = ", ".join(entry.name for entry in REGISTRY.values() if entry.role == role)
    raise ModelNotFoundError(
        f"{name} is not a file, a directory or a registered {role}; the registry has "
        f"{registry_names}."
    )


def _import_network(import_path: str) -> object:
    """Return the PyTorch module at `import_path`, or call the class or function there."""
    target = import_object(import_path)
    if isinstance(target, TorchModule) and not isinstance(target, type):
        return target
    try:
        return target()
    except Exception as error:  # the user's code may raise anything
        raise PluginError(f"{import_path}() raised {type(error).__name__}: {error}.") from error


def _make_module_source(module: object, name: str) -> ModelSource:
    from kinbase.graph.formats.torch_modules import TracedModule

    return ModelSource(name, traced=TracedModule(module, name))


def _create_untrained_weights(name: str) -> Path:
    """Return the file with randomly initialised SphereFace weights, writing it on first use."""
    from safetensors.numpy import save

    from kinbase.graph.architectures import sphereface

    path = get_home_directory() / "models" / f"{name}.safetensors"
    if not path.exists():
        is_square = name == UNTRAINED_SQUARE_MODEL
        input_size = sphereface.SQUARE_INPUT_SIZE if is_square else sphereface.PUBLISHED_INPUT_SIZE
        write_atomic(path, save(sphereface.initialize_sphereface_weights(input_size)))
    return path


def _find_in_directory(directory: Path, role: Role) -> Path:
    """Return a model directory itself, or the only network for `role` in a publisher's pack."""
    if (directory / METADATA_FILE).exists():
        return directory
    if (directory / CHECKPOINT_FILE).exists():
        raise ModelNotFoundError(
            f"{directory} is an unfinished run: finish it with `kinbase finetune --resume`."
        )
    network_paths = sorted(
        path
        for pattern in (f"*{_SYMBOL_SUFFIX}", *_PACK_FILE_PATTERNS[role])
        for path in directory.rglob(pattern)
        if not path.name.startswith(".")
    )
    if not network_paths:
        raise ModelNotFoundError(
            f"{directory} has no {METADATA_FILE}: pass a model directory or a weights file."
        )
    if len(network_paths) > 1:
        raise ModelNotFoundError(
            f"{directory} contains several networks ({format_truncated_list(network_paths)}): "
            "pass a model directory or a weights file."
        )
    return network_paths[0]


def _list_network_files(path: Path) -> tuple[Path, ...]:
    """Return the network's file, an MXNet symbol file and params file, or MTCNN's stages."""
    if path.is_dir():
        return (path / NETWORK_FILE,)
    if path.name in MTCNN_FILE_NAMES:
        return tuple(map(path.with_name, MTCNN_FILE_NAMES))
    if match := _PARAMS_FILE_PATTERN.fullmatch(path.name):
        return path.with_name(match["prefix"] + _SYMBOL_SUFFIX), path
    if path.name.endswith(_SYMBOL_SUFFIX):
        return path, _find_latest_params_file(path)
    return (path,)


def _find_latest_params_file(symbol_path: Path) -> Path:
    """Return the params file of the latest epoch, or that of epoch 0 if none exists."""
    prefix = symbol_path.name.removesuffix(_SYMBOL_SUFFIX)
    paths_by_epoch = {}
    for path in symbol_path.parent.glob(f"{glob.escape(prefix)}-*"):
        match = _PARAMS_FILE_PATTERN.fullmatch(path.name)
        if match and match["prefix"] == prefix:
            paths_by_epoch[int(match["epoch"])] = path
    if not paths_by_epoch:
        return symbol_path.with_name(f"{prefix}-0000.params")
    return paths_by_epoch[max(paths_by_epoch)]


def _check_total_size(files: Sequence[Path]) -> None:
    if sum(file.stat().st_size for file in files) > MAX_MODEL_BYTES:
        raise LimitExceededError(
            f"{files[0]} is larger than {MAX_MODEL_BYTES >> 30} GiB, the limit for a model."
        )


def _check_network_file(path: Path) -> None:
    if not path.is_file() and path.name in MTCNN_FILE_NAMES:
        raise ModelNotFoundError(
            f"{path} is missing: MTCNN is a directory with {', '.join(MTCNN_FILE_NAMES)}."
        )
    if not path.is_file():
        raise ModelNotFoundError(
            f"{path} is missing: an MXNet checkpoint is a symbol file and a .params file."
        )
    with path.open("rb") as file:
        if file.read(40).startswith(b"version https://git-lfs"):
            raise CorruptModelError(
                f"{path} is a Git LFS pointer, not the weights: run `git lfs pull` in its "
                "repository."
            )
