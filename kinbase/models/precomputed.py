"""Precomputed embeddings, which replace a network: each image is looked up in an `.npz` file."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np

from kinbase.data.images.collection import ImageCollection
from kinbase.data.images.embeddings_file import (
    EmbeddingsFile,
    check_informative_rows,
    read_embeddings_file,
)
from kinbase.data.images.hashing import hash_images
from kinbase.data.trials.resolving import resolve_paths
from kinbase.errors import DatasetError, FileAccessError, format_option, format_truncated_list
from kinbase.io.hashing import hash_bytes
from kinbase.matching.projection import Projection
from kinbase.models.embeddings_reference import EmbeddingsReference, list_locations
from kinbase.models.network_signature import NetworkSignature
from kinbase.progress import logger

_EMPTY_FILE_HASH = hash_bytes(b"")
_STORED_HASH_BYTES = 8

# What must show that an image file is the one that was embedded: its hash, or at least its path.
type ImageEvidence = Literal["hash", "path"]


@dataclass(frozen=True)
class PrecomputedEmbeddings:
    """An embeddings file, which is read on first use.

    Attributes:
        path: The `.npz` file.
        projections: The projections that fine-tuning has fitted, in the order of application.
        reference: What a model directory records about the file; None for a bare file, and for
            a directory that holds a copy.
        image_hashes: As in `EmbeddingsReference`.
        required_evidence: What `check_images` demands of the images that `image_hashes` lacks.
            None demands nothing.
    """

    path: Path
    projections: Sequence[Projection] = ()
    reference: EmbeddingsReference | None = None
    image_hashes: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.uint64))
    required_evidence: ImageEvidence | None = None

    @classmethod
    def from_arrays(
        cls,
        path: Path,
        arrays: Mapping[str, np.ndarray],
        reference: EmbeddingsReference | None = None,
    ) -> Self:
        """Open the file at `path` with the projections that `to_arrays` returned."""
        projections = [
            Projection(arrays[f"matrix/{index}"], arrays[f"bias/{index}"])
            for index in range(len(arrays) // 2)
        ]
        if reference:
            return cls(path, projections, reference, reference.image_hashes)
        return cls(path, projections)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the projections under their stored names."""
        return {
            f"{name}/{index}": array
            for index, projection in enumerate(self.projections)
            for name, array in projection.to_arrays().items()
        }

    def get_embeddings(self, root: Path, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Look up the N images whose paths relative to `root` are `names`.

        Returns:
            The projected embeddings, of shape (N, D), and the mask of images without a face.
        """
        row_indices = self._find_rows(root, names)
        embeddings = self._content.embeddings[row_indices]
        no_face_mask = self._content.no_face_mask[row_indices]
        check_informative_rows(embeddings, no_face_mask, f"{self.path}, for the listed images,")
        for projection in self.projections:
            embeddings = projection(embeddings)
        return embeddings, no_face_mask

    def compute_content_hashes(self, root: Path, names: Sequence[str]) -> list[bytes]:
        """Return a hash that only copies of an image share: that of its embedding.

        An image without a face has no distinctive embedding, so its path is hashed instead.
        """
        return [self._hash_row(row) for row in self._find_rows(root, names)]

    def add_projection(self, projection: Projection) -> Self:
        """Return a copy that applies `projection` after the existing ones."""
        return replace(self, projections=[*self.projections, projection])

    def replace_file(self, path: Path) -> Self:
        """Return a copy that reads other images' embeddings, made by the same network."""
        replacement = replace(self, path=path, reference=self.reference or self.create_reference())
        _ = replacement._content  # reading the file checks its network
        return replacement

    def require_file(self, model_name: str) -> None:
        """Raise FileAccessError if the file that a model directory refers to is missing."""
        if not self.path.is_file():
            raise FileAccessError(
                f"{model_name} holds no embeddings, and {self.path}, which it was made from, is "
                f"missing: restore it, or pass an .npz file as {format_option('faces')}."
            )

    def create_reference(self, model_directory: Path = Path()) -> EmbeddingsReference:
        """Return what `model_directory` stores in place of the file."""
        return EmbeddingsReference(
            locations=list_locations(self.path, model_directory),
            signature=NetworkSignature.from_file(self._content),
            image_hashes=self.image_hashes,
        )

    def record_images(self, root: Path, names: Sequence[str], use_cache: bool) -> Self:
        """Return a copy that has the hashes of the embedded images below `root`.

        Args:
            root: A directory of images, or an embeddings file, which has none.
            names: Some of the images. Their stored paths show which rows belong to `root`.
            use_cache: Whether to use the persistent index of file hashes.
        """
        if not root.is_dir():
            return self
        stored_paths = self._content.paths
        row_by_name = dict(zip(names, self._find_rows(root, names), strict=True))
        prefix = stored_paths[row_by_name[names[0]]].removesuffix(names[0])
        for row, path in enumerate(stored_paths):
            if path.startswith(prefix):
                row_by_name.setdefault(path.removeprefix(prefix), row)
        hash_pairs = self._hash_images(root, row_by_name, use_cache).values()
        new_hashes = np.array([*hash_pairs], np.uint64).reshape(-1, 2)
        image_hashes = np.unique(np.vstack([self.image_hashes, new_hashes]), axis=0)
        return replace(self, image_hashes=image_hashes)

    def check_images(self, root: Path, names: Sequence[str], use_cache: bool) -> None:
        """Raise DatasetError unless the files `names` below `root` are the embedded images."""
        if not (root.is_dir() and (len(self.image_hashes) or self.required_evidence)):
            return
        row_by_name = dict(zip(names, self._find_rows(root, names), strict=True))
        recorded_pairs = set(map(tuple, self.image_hashes.tolist()))
        recorded_embeddings = {embedding_hash for embedding_hash, _ in recorded_pairs}
        unconfirmed = {
            name: embedding_hash
            for name, (embedding_hash, image_hash) in self._hash_images(
                root, row_by_name, use_cache
            ).items()
            if (embedding_hash, image_hash) not in recorded_pairs
        }
        fix = (
            f"embed them with the same network and pass that .npz file as {format_option('faces')}"
        )
        if changed := [name for name in unconfirmed if unconfirmed[name] in recorded_embeddings]:
            raise DatasetError(
                f"{root} holds other images than those embedded in {self.path} "
                f"({format_truncated_list(changed)}), and the model has no network: {fix}."
            )
        if not (unconfirmed and self.required_evidence):
            return
        stored_paths = self._content.paths
        if self.required_evidence == "hash" or not all(
            _is_same_location(stored_paths[row_by_name[name]], root, name) for name in unconfirmed
        ):
            raise DatasetError(
                f"Nothing shows that {format_truncated_list([*unconfirmed])} in {root} are the "
                f"images embedded in {self.path}, and the model has no network: {fix}, or omit "
                "that option."
            )
        logger.warning("The images in %s are not embedded: %s stands for them.", root, self.path)

    def _hash_images(
        self, root: Path, row_by_name: Mapping[str, int], use_cache: bool
    ) -> dict[str, tuple[int, int]]:
        """Return the hash of each image's embedding and file. Missing and empty files have none."""
        collection = ImageCollection.from_directory(root, [*row_by_name])
        file_hashes = hash_images(collection, use_cache, on_error=lambda *_: None).hashes
        return {
            name: (_truncate_hash(self._hash_row(row)), _truncate_hash(bytes.fromhex(file_hash)))
            for (name, row), file_hash in zip(row_by_name.items(), file_hashes, strict=True)
            if file_hash not in ("", _EMPTY_FILE_HASH)
        }

    def _hash_row(self, row: int) -> bytes:
        paths, embeddings, no_face_mask = self._content
        content = paths[row].encode() if no_face_mask[row] else embeddings[row].tobytes()
        return hashlib.sha256(content).digest()

    @cached_property
    def _content(self) -> EmbeddingsFile:
        content = read_embeddings_file(self.path)
        if self.reference:
            self.reference.signature.check_same_network(content, self.path)
        return content

    @cached_property
    def _row_indices(self) -> dict[str, int]:
        return {path: index for index, path in enumerate(self._content.paths)}

    def _find_rows(self, root: Path, names: Sequence[str]) -> list[int]:
        """The stored paths may be relative to any ancestor of `root`, so each one is tried."""
        directory_names = root.absolute().parts[1:]
        for start in range(len(directory_names) + 1):
            prefix = "".join(f"{directory_name}/" for directory_name in directory_names[start:])
            if all(prefix + name in self._row_indices for name in names):
                return [self._row_indices[prefix + name] for name in names]
        stored_paths = resolve_paths(self.path, list(names), str(root))
        return [self._row_indices[stored_paths[name][0]] for name in names]


def _truncate_hash(digest: bytes) -> int:
    return int.from_bytes(digest[:_STORED_HASH_BYTES])


def _is_same_location(stored_path: str, root: Path, name: str) -> bool:
    """Return whether `stored_path` names no other directory than `root` for the image `name`."""
    directory = root.absolute()
    is_below_root = f"{directory.as_posix()}/{name}".endswith(f"/{stored_path}")
    return is_below_root or stored_path.endswith(f"/{directory.name}/{name}")
