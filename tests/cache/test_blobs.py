"""The blob store's integrity checks and eviction."""

import os
from pathlib import Path

import numpy as np
import pytest

from kinbase.cache.blobs import BlobStore
from kinbase.errors import FileAccessError

ARRAY = np.arange(50, dtype=np.float16).reshape(10, 5)


@pytest.fixture
def store():
    return BlobStore(Path("blobs"), ".blob")


def test_load_returns_concatenated_chunks_and_metadata(store):
    saved_array = store.save("key", [ARRAY[:3], ARRAY[3:]], {"scale": 0.5})
    blob = store.load("key")
    np.testing.assert_array_equal(saved_array, ARRAY, strict=True)
    np.testing.assert_array_equal(blob.array, ARRAY, strict=True)
    assert blob.metadata == {"scale": 0.5}


def test_metadata_is_read_after_chunks(store):
    means = np.zeros(1)

    def generate_chunks():
        yield ARRAY
        means[0] = 7

    store.save("key", generate_chunks(), {"means": means})
    assert store.load("key").metadata["means"] == 7


@pytest.mark.parametrize("file_name", ["key.blob", "key.blob.npz"])
@pytest.mark.parametrize("byte_count", [0, 20, ARRAY.nbytes])
def test_corrupt_blob_is_cache_miss(store, file_name, byte_count):
    store.save("key", [ARRAY])
    (store.directory / file_name).write_bytes(bytes(byte_count))
    assert store.load("key") is None


def test_reserve_evicts_least_recently_used_blob(store):
    for timestamp, key in enumerate(["first", "second"]):
        store.save(key, [ARRAY])
        os.utime(store.directory / f"{key}.blob", (timestamp, timestamp))
    store.load("first")
    assert store.reserve(ARRAY.nbytes, max_bytes=2 * ARRAY.nbytes)
    assert sorted(os.listdir(store.directory)) == ["first.blob", "first.blob.npz"]


def test_blob_over_limit_evicts_nothing(store):
    store.save("key", [ARRAY])
    assert not store.reserve(1001, max_bytes=1000)
    assert store.load("key") is not None


def test_interrupted_save_leaves_no_file(store):
    def generate_chunks():
        yield ARRAY
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.save("key", generate_chunks())
    assert os.listdir(store.directory) == []


def test_save_to_unusable_directory_raises_file_access_error(store):
    store.directory.touch()
    with pytest.raises(FileAccessError, match=r"key\.blob"):
        store.save("key", [ARRAY])
