"""The cache of the frozen layers' output."""

import shutil
from pathlib import Path

import pytest

from kinbase.cache.directories import get_cache_directory
from kinbase.training.data.frozen_prefix import FrozenPrefix

MINIMAL_OVERRIDES = {"epochs": 1, "shrink": False, "fall_back": False, "correction": None}


@pytest.fixture
def train_network(finetune):
    """Return a function that runs one epoch of `best`, and returns the bytes of its network."""

    def run_one_epoch(output, overrides=None, **options):
        finetune(output, MINIMAL_OVERRIDES | (overrides or {}), recipe="best", **options)
        return Path(output, "network.onnx").read_bytes()

    return run_one_epoch


@pytest.fixture
def frozen_passes(monkeypatch):
    """The image count of each pass of the frozen layers. An uncached run makes one per split."""
    image_counts = []
    original_generate_chunks = FrozenPrefix._generate_chunks

    def record_pass(prefix, crops, *arguments):
        image_counts.append(len(crops))
        return original_generate_chunks(prefix, crops, *arguments)

    monkeypatch.setattr(FrozenPrefix, "_generate_chunks", record_pass)
    return image_counts


def list_cache_entries():
    return sorted(get_cache_directory().glob("*.frozen"))


def test_other_seed_and_objective_options_reuse_cached_output(train_network, frozen_passes):
    train_network("first")
    cached_network = train_network("second", {"objective.temperature": 0.2}, seed=1)
    assert len(frozen_passes) == 2
    fresh_network = train_network("fresh", {"objective.temperature": 0.2}, seed=1, cache=False)
    assert len(frozen_passes) == 4
    assert cached_network == fresh_network


def test_deeper_tail_recomputes_both_splits(train_network, frozen_passes):
    train_network("first")
    train_network("deeper", {"tail.blocks": 2})
    assert len(frozen_passes) == 4


def test_changed_training_image_recomputes_only_its_split(
    synthetic_dataset, train_network, frozen_passes
):
    train_network("first")
    training_root = shutil.copytree(synthetic_dataset.train, Path("edited"))
    first_image, second_image = sorted(training_root.rglob("*.jpg"))[:2]
    first_image.write_bytes(second_image.read_bytes())
    train_network("second", train=training_root)
    assert len(frozen_passes) == 3


def test_corrupt_entries_are_recomputed(train_network, frozen_passes):
    expected_network = train_network("first")
    modified_entry, truncated_entry = list_cache_entries()
    modified_entry.write_bytes(b"\x7f" + modified_entry.read_bytes()[1:])
    truncated_entry.write_bytes(truncated_entry.read_bytes()[:100])
    assert train_network("second") == expected_network
    assert len(frozen_passes) == 4


def test_size_limit_evicts_oldest_entries(train_network, monkeypatch):
    train_network("first")
    old_entries = list_cache_entries()
    total_bytes = sum(path.stat().st_size for path in old_entries)
    monkeypatch.setenv("KINBASE_FROZEN_GIB", str(1.1 * total_bytes / 2**30))
    train_network("second", {"traits.blocks": 1})
    assert len(list_cache_entries()) == 2
    assert set(list_cache_entries()).isdisjoint(old_entries)


def test_zero_size_limit_gives_same_network(train_network, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("KINBASE_FROZEN_GIB", "0")
        uncached_network = train_network("uncached")
    assert not list_cache_entries()
    assert train_network("cached") == uncached_network
