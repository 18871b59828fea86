"""A key-value store for many small values, such as embeddings, in one SQLite file."""

import json
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from itertools import batched
from typing import Any, Protocol

from kinbase.cache.directories import create_private_directory, get_cache_directory
from kinbase.progress import logger

_CREATE_TABLE = (
    "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB, checksum INTEGER)"
)
_SELECT_KEYS = "SELECT key FROM entries"
_SELECT_ENTRIES = "SELECT * FROM entries WHERE key IN (SELECT value FROM json_each(?))"
_INSERT_ENTRY = "INSERT OR REPLACE INTO entries VALUES (?, ?, ?)"
_KEYS_PER_QUERY = 10_000
_PAGE_CACHE_KIB = 1 << 16
_LOCK_TIMEOUT_SECONDS = 60


class CacheValue(Protocol):
    """A value that a `KeyValueStore` can store."""

    def to_bytes(self) -> bytes: ...


class KeyValueStore[Value: CacheValue]:
    """A persistent cache that several processes can share.

    A corrupt entry is a miss, a corrupt database is deleted, and an inaccessible one disables the
    store. None of these raises an exception.

    Args:
        namespace: The database's file stem: a fingerprint of everything that determines the values,
            except what is in their keys.
        deserialize: The inverse of the values' `to_bytes`.
        enabled: If False, nothing is read or written.
    """

    def __init__(
        self, namespace: str, deserialize: Callable[[bytes], Value], enabled: bool
    ) -> None:
        self._path = get_cache_directory() / f"{namespace}.sqlite"
        self._deserialize = deserialize
        self._enabled = enabled

    def list_keys(self) -> list[str]:
        """Return all stored keys."""
        return [key for (key,) in self._execute(_SELECT_KEYS, [()])]

    def get_many(self, keys: Sequence[str]) -> dict[str, Value]:
        """Return the values of those `keys` that have an intact entry."""
        # Sorted keys need the fewest disk seeks.
        parameter_sets = [[json.dumps(batch)] for batch in batched(sorted(keys), _KEYS_PER_QUERY)]
        return {
            key: self._deserialize(content)
            for key, content, checksum in self._execute(_SELECT_ENTRIES, parameter_sets)
            if isinstance(content, bytes) and checksum == _compute_checksum(key, content)
        }

    def put_many(self, items: Iterable[tuple[str, Value]]) -> None:
        """Insert or replace (key, value) pairs, in one transaction."""
        self._put_serialized((key, value.to_bytes()) for key, value in items)

    def get_or_compute(self, key: str, compute: Callable[[], Value]) -> Value:
        """Return the value of `key`, which is computed and stored on a miss.

        A computed value is also serialised and deserialised, so that it is bit-for-bit what a later
        hit returns.
        """
        cache_hits = self.get_many([key])
        if key in cache_hits:
            return cache_hits[key]
        content = compute().to_bytes()
        self._put_serialized([(key, content)])
        return self._deserialize(content)

    def _put_serialized(self, items: Iterable[tuple[str, bytes]]) -> None:
        rows = [(key, content, _compute_checksum(key, content)) for key, content in items]
        self._execute(_INSERT_ENTRY, rows)

    def _execute(self, statement: str, parameter_sets: Sequence[Sequence[object]]) -> list[Any]:
        """Run `statement` once for each parameter set, and return all result rows."""
        if not (self._enabled and parameter_sets):
            return []
        try:
            create_private_directory(self._path.parent)
            connection = sqlite3.connect(self._path, timeout=_LOCK_TIMEOUT_SECONDS)
            with closing(connection), connection:
                connection.execute(f"PRAGMA cache_size = -{_PAGE_CACHE_KIB}")
                connection.execute(_CREATE_TABLE)
                return [
                    row
                    for parameters in parameter_sets
                    for row in connection.execute(statement, parameters)
                ]
        except (sqlite3.OperationalError, OSError) as error:
            logger.warning("Continuing without the cache %s: %s.", self._path, error)
            self._enabled = False
        except sqlite3.DatabaseError:
            logger.warning("The cache %s was corrupt and has been reset.", self._path)
            self._path.unlink(missing_ok=True)
        return []


def _compute_checksum(key: str, content: bytes) -> int:
    return zlib.crc32(content, zlib.crc32(key.encode()))
