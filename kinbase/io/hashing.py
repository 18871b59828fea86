"""SHA-256 digests of files, bytes and settings. Stored files record all three."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

_SHORT_DIGEST_LENGTH = 32  # hexadecimal digits


def hash_files(*paths: Path) -> str:
    """Return the hexadecimal SHA-256 of the files' concatenated content."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def hash_bytes(content: bytes | memoryview) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:_SHORT_DIGEST_LENGTH]


def compute_fingerprint(*values: object) -> str:
    """Return a 32-digit hash of JSON-serialisable values. Dictionary order does not matter."""
    return hash_bytes(json.dumps(values, sort_keys=True).encode())


def compute_list_fingerprint(chunks: Iterable[list[object]]) -> str:
    """Return `compute_fingerprint` of the list that the non-empty `chunks` form, one at a time."""
    digest = hashlib.sha256(b"[[")
    for index, chunk in enumerate(chunks):
        separator = ", " if index else ""
        digest.update((separator + json.dumps(chunk, sort_keys=True)[1:-1]).encode())
    digest.update(b"]]")
    return digest.hexdigest()[:_SHORT_DIGEST_LENGTH]
