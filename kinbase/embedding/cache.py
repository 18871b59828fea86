"""The keys and serialized values of the embedding cache."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import batched
from typing import NamedTuple, Self

import numpy as np
import safetensors.numpy

from kinbase.alignment.settings import Settings
from kinbase.cache.key_value import KeyValueStore
from kinbase.cache.versions import ALL_FACES_VERSION, EMBEDDING_VERSION
from kinbase.io.hashing import compute_fingerprint
from kinbase.matching.vectors import unit
from kinbase.models.loading import LoadedModel

_STORED_DTYPE = np.dtype("<f4")
_COPY_BATCH_SIZE = 4096
_QUICK_SEARCH_SUFFIX = "/quick"


class MainFaceEntry(NamedTuple):
    """The embedding of an image's main face, and the number of faces in the image."""

    embedding: np.ndarray
    face_count: int

    def to_bytes(self) -> bytes:
        embedding_bytes = self.embedding.astype(_STORED_DTYPE).tobytes()
        return embedding_bytes + self.face_count.to_bytes(4, "little")

    @classmethod
    def from_bytes(cls, value: bytes) -> Self:
        embedding = np.frombuffer(value, _STORED_DTYPE, count=len(value) // 4 - 1)
        return cls(embedding, int.from_bytes(value[-4:], "little"))


class AllFacesEntry(NamedTuple):
    """Every face of an image, as float32 arrays with one row for each face."""

    embeddings: np.ndarray
    boxes: np.ndarray
    landmarks: np.ndarray
    measures: np.ndarray  # score, sharpness, visible fraction and frontalness

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(self._asdict())

    @classmethod
    def from_bytes(cls, value: bytes) -> Self:
        return cls(**safetensors.numpy.load(value))


def compute_embedding_cache_key(model: LoadedModel, settings: Settings, *key_parts: object) -> str:
    """Hash everything that decides the embedding of a crop, and further JSON-like `key_parts`."""
    return _compute_network_key(model.cache_key, model, settings, *key_parts)


def _compute_network_key(
    network_key: str, model: LoadedModel, settings: Settings, *key_parts: object
) -> str:
    """`network_key` identifies `model` or one of its ensemble members."""
    int8_parts = [model.int8_ranges] if settings.precision == "int8" else []
    return compute_fingerprint(
        EMBEDDING_VERSION, network_key, settings.compute.to_dict(), *int8_parts, *key_parts
    )


class MainFaceCache:
    """One model's main-face embeddings, by content hash and `Cropper.get_cache_tag`."""

    def __init__(self, model: LoadedModel, settings: Settings) -> None:
        def open_store(network_key: str) -> KeyValueStore[MainFaceEntry]:
            namespace = _compute_network_key(network_key, model, settings)
            return KeyValueStore(namespace, MainFaceEntry.from_bytes, settings.cache)

        self._store = open_store(model.cache_key)
        self._member_stores = [open_store(member.cache_key) for member in model.members]

    def get_entries(self, hashes_and_tags: Iterable[tuple[str, str]]) -> dict[str, MainFaceEntry]:
        """Return the cached entries, by content hash."""
        keys = [f"{content_hash}/{tag}" for content_hash, tag in hashes_and_tags]
        entries = self._store.get_many(keys)
        if self._member_stores:
            entries |= self._combine_member_entries([key for key in keys if key not in entries])
        return {key.partition("/")[0]: entry for key, entry in entries.items()}

    def put_entries(self, entries: Iterable[tuple[str, str, MainFaceEntry]]) -> None:
        """Store triples of a content hash, a tag and an entry."""
        self._store.put_many(
            (f"{content_hash}/{tag}", entry) for content_hash, tag, entry in entries
        )

    def copy_from(self, other: Self, transform: Callable[[np.ndarray], np.ndarray]) -> None:
        """Store every entry of `other`, with `transform` applied to the (N, D) embeddings."""
        for keys in batched(other._store.list_keys(), _COPY_BATCH_SIZE):
            if entries := other._store.get_many(keys):
                embeddings = transform(np.stack([entry.embedding for entry in entries.values()]))
                self._store.put_many(
                    (key, MainFaceEntry(embedding, entry.face_count))
                    for (key, entry), embedding in zip(entries.items(), embeddings, strict=True)
                )

    def _combine_member_entries(self, keys: list[str]) -> dict[str, MainFaceEntry]:
        """An ensemble's embedding is the concatenation of its members' normalized embeddings."""
        entries_by_member = [store.get_many(keys) for store in self._member_stores]
        combined_entries = {}
        for key in keys:
            if all(key in entries for entries in entries_by_member):
                embeddings = [unit(entries[key].embedding) for entries in entries_by_member]
                face_count = entries_by_member[0][key].face_count
                combined_entries[key] = MainFaceEntry(np.hstack(embeddings), face_count)
        return combined_entries


class AllFacesCache:
    """One model's embeddings of every face in an image, by content hash.

    Args:
        model: The embedding model.
        settings: How the model runs.
        cropper_tag: The result of `Cropper.get_cache_tag` for a photo.
        thorough: Whether the search includes tiny faces. An empty result of a search that does not
            is stored under a separate key, which a thorough search ignores.
    """

    def __init__(
        self, model: LoadedModel, settings: Settings, cropper_tag: str, thorough: bool
    ) -> None:
        key_part = f"all faces {ALL_FACES_VERSION} {cropper_tag}"
        namespace = compute_embedding_cache_key(model, settings, key_part)
        self._store = KeyValueStore(namespace, AllFacesEntry.from_bytes, settings.cache)
        self._thorough = thorough

    def get_entries(self, content_hashes: Sequence[str]) -> dict[str, AllFacesEntry]:
        """Return the cached entries, by content hash."""
        keys = [*content_hashes]
        if not self._thorough:
            keys += [content_hash + _QUICK_SEARCH_SUFFIX for content_hash in content_hashes]
        entries = self._store.get_many(keys)
        return {key.removesuffix(_QUICK_SEARCH_SUFFIX): entry for key, entry in entries.items()}

    def put_entries(self, entries: Mapping[str, AllFacesEntry]) -> None:
        """Store entries that are keyed by content hash."""
        self._store.put_many(
            (key if self._thorough or len(entry.boxes) else key + _QUICK_SEARCH_SUFFIX, entry)
            for key, entry in entries.items()
        )
