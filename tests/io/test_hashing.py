"""Digests that stored files record."""

import hashlib
from pathlib import Path

from kinbase.io.hashing import compute_fingerprint, hash_files


def test_hash_of_several_files_is_hash_of_their_concatenation():
    Path("first").write_bytes(b"abc")
    Path("second").write_bytes(b"def")
    assert hash_files(Path("first"), Path("second")) == hashlib.sha256(b"abcdef").hexdigest()


def test_fingerprint_is_hash_of_json_with_sorted_keys():
    expected = hashlib.sha256(b'[1, {"a": null, "b": [2]}]').hexdigest()[:32]
    assert compute_fingerprint(1, {"b": (2,), "a": None}) == expected
