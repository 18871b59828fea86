"""A large collection's embeddings are cached as one array, which never outlives its inputs."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import kinbase
from kinbase.cache.directories import get_cache_directory
from kinbase.embedding import collection_cache
from kinbase.embedding.cache import MainFaceCache


@pytest.fixture
def embed_faces(synthetic_dataset, monkeypatch):
    """Embeds `faces`, which a test may change, and has already done so once."""
    monkeypatch.setattr(collection_cache, "MIN_IMAGE_COUNT", 2)
    shutil.copytree(next(synthetic_dataset.val.glob("F*")), "faces")

    def embed(**options):
        return kinbase.embed("faces", model=synthetic_dataset.network, **options).embeddings

    embed()
    return embed


def test_second_run_looks_up_no_entry(embed_faces, monkeypatch):
    expected = embed_faces(cache=False)
    monkeypatch.delattr(MainFaceCache, "get_entries")
    np.testing.assert_array_equal(embed_faces(), expected)


def test_swapped_files_swap_their_rows(embed_faces):
    expected = embed_faces()[[1, 0]]
    first_path, second_path, *_ = sorted(Path("faces").rglob("*.jpg"))
    first_content = first_path.read_bytes()
    first_path.write_bytes(second_path.read_bytes())
    second_path.write_bytes(first_content)
    np.testing.assert_array_equal(embed_faces()[:2], expected)


def test_other_settings_miss(embed_faces):
    options = {"input_scaling": "bgr,0,1"}
    np.testing.assert_array_equal(embed_faces(**options), embed_faces(**options, cache=False))
    assert not np.array_equal(embed_faces(**options), embed_faces())


def test_changing_result_leaves_cache_intact(embed_faces):
    embed_faces()[:] = 0
    np.testing.assert_array_equal(embed_faces(), embed_faces(cache=False))


def test_corrupt_array_is_rebuilt(embed_faces):
    paths = [*get_cache_directory().glob("*.embeddings")]
    assert paths
    for path in paths:
        path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_array_equal(embed_faces(), embed_faces(cache=False))
