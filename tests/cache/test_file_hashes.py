"""How often an image file is read."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import load_crops
from PIL import Image

import kinbase

MIN_FILE_AGE_SECONDS = 0.02
requires_ctime = pytest.mark.skipif(os.name != "posix", reason="needs POSIX ctime")


@pytest.fixture
def opened_names(monkeypatch):
    """The name of each image file that is opened, in order."""
    names = []

    def record_open(path, *args, **kwargs):
        names.append(Path(path).name)
        return open(path, *args, **kwargs)

    monkeypatch.setattr("kinbase.cache.file_hashes.MIN_FILE_AGE_SECONDS", MIN_FILE_AGE_SECONDS)
    monkeypatch.setattr("kinbase.io.decoding.open", record_open, raising=False)
    return names


@pytest.fixture
def crops(synthetic_dataset):
    """Four crops, of which the first three are saved in `faces`."""
    crops = load_crops(synthetic_dataset.val, 4)
    Path("faces").mkdir()
    for name, crop in zip("abc", crops[:3], strict=True):
        Image.fromarray(crop).save(f"faces/{name}.bmp")
    return crops


def embed_faces(model):
    time.sleep(2.5 * MIN_FILE_AGE_SECONDS)
    return kinbase.embed("faces", model=model, aligned=True).embeddings


@requires_ctime
def test_unchanged_file_is_read_once(synthetic_dataset, crops, opened_names):
    expected = embed_faces(synthetic_dataset.network)
    np.testing.assert_array_equal(embed_faces(synthetic_dataset.network), expected)
    assert opened_names == ["a.bmp", "b.bmp", "c.bmp"]


@requires_ctime
def test_edit_with_same_size_and_mtime_is_detected(synthetic_dataset, crops, opened_names):
    original_embeddings = embed_faces(synthetic_dataset.network)
    original_status = os.stat("faces/b.bmp")
    with open("faces/b.bmp", "r+b") as file:
        Image.fromarray(crops[3]).save(file, "bmp")
    os.utime("faces/b.bmp", ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    opened_names.clear()

    embeddings = embed_faces(synthetic_dataset.network)
    assert (embeddings != original_embeddings).any(axis=1).tolist() == [False, True, False]
    assert opened_names == ["b.bmp"]


def test_align_reads_each_image_once(synthetic_dataset, opened_names):
    source = synthetic_dataset.raw / "val"
    kinbase.align(source, "out", landmarks=source / "landmarks.csv")
    assert len(opened_names) == len(set(opened_names)) == 96
