"""What a model directory stores about the embeddings file that it was made from."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from kinbase.models.network_signature import NetworkSignature

_SIGNATURE_PREFIX = "signature/"


@dataclass(frozen=True)
class EmbeddingsReference:
    """Finds and identifies an embeddings file. It holds none of the embeddings.

    Attributes:
        locations: The file's path relative to the model directory, and as the user gave it.
        signature: Identifies the network that made the file.
        image_hashes: The hash of an embedding and that of its image file, as uint64 of shape
            (N, 2), for the images that were present when the model was made.
    """

    locations: list[str]
    signature: NetworkSignature
    image_hashes: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restore a reference from the result of `to_arrays`."""
        signature_arrays = {
            name.removeprefix(_SIGNATURE_PREFIX): array
            for name, array in arrays.items()
            if name.startswith(_SIGNATURE_PREFIX)
        }
        return cls(
            locations=json.loads(arrays["locations"].tobytes()),
            signature=NetworkSignature.from_arrays(signature_arrays),
            image_hashes=arrays["image_hashes"],
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays under their stored keys."""
        signature_arrays = self.signature.to_arrays()
        return {
            "locations": np.frombuffer(json.dumps(self.locations).encode(), np.uint8),
            "image_hashes": self.image_hashes,
            **{_SIGNATURE_PREFIX + name: array for name, array in signature_arrays.items()},
        }

    def locate_file(self, model_directory: Path) -> Path:
        """Return the first location that exists, or else the path as the user gave it."""
        relative_path, given_path = self.locations
        path = Path(os.path.normpath(model_directory.resolve() / relative_path))
        return path if path.is_file() else Path(given_path)


def list_locations(path: Path, model_directory: Path) -> list[str]:
    """Return the `locations` of the embeddings file at `path`."""
    relative_path = path.parent.resolve() / path.name
    with suppress(ValueError):  # on Windows, no relative path leads to another drive
        relative_path = relative_path.relative_to(model_directory.resolve(), walk_up=True)
    return [relative_path.as_posix(), path.as_posix()]
