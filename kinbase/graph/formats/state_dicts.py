"""Read weights that have no graph (`.pth`, `.safetensors`), recognising the network by its keys."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kinbase.constants import CROP_SHAPE
from kinbase.errors import UnsupportedModelError, format_truncated_list
from kinbase.graph import Graph
from kinbase.graph.architectures.builder import GraphBuilder
from kinbase.graph.architectures.iresnet import build_adaface_iresnet, build_arcface_iresnet
from kinbase.graph.architectures.mtcnn import build_onet, build_pnet, build_rnet
from kinbase.graph.architectures.retinaface import build_retinaface
from kinbase.graph.architectures.sphereface import build_sphereface, infer_sphereface_input_size
from kinbase.graph.architectures.vgg_face import build_vgg_face
from kinbase.graph.formats.errors import make_unreadable_error
from kinbase.graph.formats.torch_checkpoints import read_torch_checkpoint
from kinbase.graph.preprocessing import CENTERED_PIXELS, Preprocessing
from kinbase.graph.roles import Role, make_wrong_role_error


@dataclass(frozen=True)
class Architecture:
    """A network that can be rebuilt from its state dict.

    Attributes:
        key_pattern: A regular expression for a key that identifies the architecture.
        role: Whether it embeds or detects faces.
        build: Builds its graph.
        input_scaling: The scaling that it takes, or None if that differs between publishers.
        input_size: The height and width of an embedder's input, or of an MTCNN stage's.
    """

    key_pattern: str
    role: Role
    build: Callable[[GraphBuilder], Graph]
    input_scaling: Preprocessing | None
    input_size: tuple[int, int] = CROP_SHAPE


class _Match(NamedTuple):
    architecture: Architecture
    key_prefix: str  # such as "module."


_MTCNN_SCALING = Preprocessing(127.5, 128)
_VGG_FACE_SCALING = Preprocessing((129.18628, 104.76238, 93.59396), (1, 1, 1))
# A file has the first architecture whose key it contains.
_ARCHITECTURES = (
    Architecture(
        r"ssh1\.conv3X3\.0\.weight", "detector", build_retinaface, Preprocessing(bgr=True)
    ),
    Architecture(r"layer1\.0\.prelu\.weight", "embedder", build_arcface_iresnet, CENTERED_PIXELS),
    # CVLface stores its network under `net` and takes RGB. Others with these keys may take BGR.
    Architecture(
        r"(?<=net\.)input_layer\.0\.weight", "embedder", build_adaface_iresnet, CENTERED_PIXELS
    ),
    Architecture(r"input_layer\.0\.weight", "embedder", build_adaface_iresnet, None),
    Architecture(
        r"relu4_3\.weight", "embedder", build_sphereface, Preprocessing(127.5, 128, bgr=True)
    ),
    Architecture(r"conv5_3\.weight", "embedder", build_vgg_face, _VGG_FACE_SCALING, (224, 224)),
    Architecture(r"dense6_3\.weight", "detector", build_onet, _MTCNN_SCALING, (48, 48)),
    Architecture(r"dense5_2\.weight", "detector", build_rnet, _MTCNN_SCALING, (24, 24)),
    Architecture(r"prelu3\.weight", "detector", build_pnet, _MTCNN_SCALING, (12, 12)),
)
# Where training scripts save the network. These take precedence over a copy such as an average.
_CONVENTIONAL_LOCATIONS = ("state_dict", "", "model", "model_state_dict", "state_dict_backbone")
_COMPILE_WRAPPER = "_orig_mod."  # `torch.compile` adds it to the keys
# Counters and classification heads, which a file may contain in addition to the network.
_IGNORED_KEYS = re.compile(r"num_batches_tracked$|^(fc6|fc8|head|body\.fc)\.")


def read_state_dict(path: Path, role: Role) -> tuple[Graph, Architecture]:
    """Build the graph of the one known network in a weights file or a training checkpoint.

    Raises:
        CorruptModelError: The file cannot be parsed.
        UnsupportedModelError: It does not contain exactly one known network of `role`.
    """
    is_safetensors = path.suffix.lower() == ".safetensors"
    arrays = _read_safetensors(path) if is_safetensors else _read_checkpoint(path, role)
    arrays = {key.replace(_COMPILE_WRAPPER, ""): array for key, array in arrays.items()}
    match = _match_architecture(arrays)
    if match is None:
        raise UnsupportedModelError(
            f"{path} contains no RetinaFace, MTCNN, IResNet, SphereFace or VGG-Face weights: "
            "export its network to ONNX."
        )
    architecture, key_prefix = match
    if architecture.role != role:
        raise make_wrong_role_error(path, architecture.role)
    state_dict = {
        key.removeprefix(key_prefix): array
        for key, array in arrays.items()
        if key.startswith(key_prefix)
    }
    graph = _build_graph(architecture, state_dict, path)
    if architecture.build is build_sphereface:
        architecture = replace(architecture, input_size=infer_sphereface_input_size(state_dict))
    return graph, architecture


def _match_architecture(keys: Iterable[str]) -> _Match | None:
    keys = [key.replace(_COMPILE_WRAPPER, "") for key in keys]
    for architecture in _ARCHITECTURES:
        for key in keys:
            if match := re.search(rf"(?:^|(?<=\.)){architecture.key_pattern}$", key):
                return _Match(architecture, key[: match.start()])
    return None


def _build_graph(
    architecture: Architecture, state_dict: dict[str, np.ndarray], path: Path
) -> Graph:
    try:
        graph = architecture.build(GraphBuilder(state_dict))
    except KeyError as error:
        raise UnsupportedModelError(
            f"{path} lacks the weight {error}: export its network to ONNX."
        ) from None
    # A variant with more layers would otherwise load without them, and give wrong embeddings.
    unused_keys = [
        key for key in state_dict if key not in graph.weights and not _IGNORED_KEYS.search(key)
    ]
    if unused_keys:
        raise UnsupportedModelError(
            f"{path} has unknown layers ({format_truncated_list(unused_keys)}): export its network "
            "to ONNX."
        )
    return graph


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file  # NumPy's loader has no bfloat16

    try:
        return {key: tensor.float().numpy() for key, tensor in load_file(path).items()}
    except SafetensorError as error:
        raise make_unreadable_error(path, "a safetensors file") from error


def _read_checkpoint(path: Path, role: Role) -> dict[str, np.ndarray]:
    """Return the state dict that has a known architecture, or an empty one if there is none."""
    checkpoint = read_torch_checkpoint(path)
    if checkpoint is None:
        raise make_unreadable_error(path, "a PyTorch file")
    if checkpoint.skipped_globals and not checkpoint.state_dicts:
        raise UnsupportedModelError(
            f"{path} contains Python objects ({format_truncated_list(checkpoint.skipped_globals)}),"
            " which could run code, and no state dict: save the network's `state_dict()`."
        )
    roles_by_location = {
        location: match.architecture.role
        for location, tensors in checkpoint.state_dicts.items()
        if (match := _match_architecture(tensors))
    }
    if not roles_by_location:
        return {}
    return checkpoint.read_arrays(_select_location(roles_by_location, role, path))


def _select_location(roles_by_location: dict[str, Role], role: Role, path: Path) -> str:
    """Choose one of a checkpoint's networks, of `role` if possible. The caller checks the role."""
    locations = [location for location, actual in roles_by_location.items() if actual == role]
    if not locations:
        return next(iter(roles_by_location))
    for location in _CONVENTIONAL_LOCATIONS:
        if location in locations:
            return location
    if len(locations) > 1:
        raise UnsupportedModelError(
            f"{path} contains several networks ({format_truncated_list(locations)}): save one of "
            "them in a separate file."
        )
    return locations[0]
