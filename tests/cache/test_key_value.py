"""The key-value store's integrity checks and permissions."""

import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from unittest.mock import Mock

import pytest

import kinbase
from kinbase.cache.directories import get_cache_directory
from kinbase.cache.key_value import KeyValueStore


@dataclass
class Text:
    value: str

    def to_bytes(self):
        return self.value.encode()


def open_store(enabled=True):
    return KeyValueStore("texts", lambda content: Text(content.decode()), enabled)


def test_get_or_compute_computes_once():
    compute = Mock(return_value=Text("a"))
    assert open_store().get_or_compute("key", compute) == Text("a")
    assert open_store().get_or_compute("key", compute) == Text("a")
    assert compute.call_count == 1


def test_corrupt_entry_is_cache_miss():
    open_store().put_many([("intact", Text("a")), ("corrupt", Text("b"))])
    with closing(sqlite3.connect(get_cache_directory() / "texts.sqlite")) as connection, connection:
        connection.execute("UPDATE entries SET value = x'00' WHERE key = 'corrupt'")
    assert open_store().get_many(["intact", "corrupt", "missing"]) == {"intact": Text("a")}


def test_disabled_store_writes_nothing():
    assert open_store(enabled=False).get_or_compute("key", lambda: Text("a")) == Text("a")
    assert not get_cache_directory().exists()


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")
def test_existing_cache_directory_is_made_private(synthetic_dataset):
    get_cache_directory().mkdir(0o755, parents=True)
    kinbase.embed(synthetic_dataset.val, model=synthetic_dataset.network)
    assert get_cache_directory().stat().st_mode & 0o077 == 0
