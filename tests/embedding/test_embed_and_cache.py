"""`embed`, and which of its results the cache may reuse."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from reference_embeddings import compute_reference_embeddings

import kinbase
from kinbase.cache.directories import get_cache_directory
from kinbase.embedding.pipeline import EmbeddingPipeline
from kinbase.errors import DownloadError
from kinbase.graph.architectures.small_network import build_small_network
from kinbase.graph.formats.onnx_export import graph_to_onnx

IMAGE_COUNT = 96


@pytest.fixture
def cache_miss_counts(monkeypatch):
    """For each run that did not find all images in the cache, the number that it embedded."""
    counts = []
    compute_main_faces = EmbeddingPipeline._compute_main_faces

    def count_and_compute(pipeline, images):
        if images:
            counts.append(len(images))
        return compute_main_faces(pipeline, images)

    monkeypatch.setattr(EmbeddingPipeline, "_compute_main_faces", count_and_compute)
    return counts


def test_embed_writes_relative_paths_and_unnormalized_embeddings(cli, synthetic_dataset):
    options = ("--model", synthetic_dataset.network, "--precision", "fp32")
    cli.get_stdout("embed", synthetic_dataset.val, *options, "-o", "embeddings.npz")
    expected = compute_reference_embeddings(synthetic_dataset.network, synthetic_dataset.val)
    saved = np.load("embeddings.npz")
    assert saved["paths"].tolist() == list(expected)
    np.testing.assert_allclose(saved["embeddings"], list(expected.values()), atol=1e-4)


@pytest.fixture
def first_run(synthetic_dataset, cache_miss_counts):
    """The embeddings of `faces` by `model.onnx`, which are copies that a test may change."""
    shutil.copytree(synthetic_dataset.val, "faces")
    shutil.copy(synthetic_dataset.network, "model.onnx")
    return kinbase.embed("faces", model="model.onnx")


def test_moved_images_hit_cache(first_run, cache_miss_counts):
    Path("faces").rename("moved")
    second_run = kinbase.embed("moved", model="model.onnx")
    np.testing.assert_array_equal(second_run.embeddings, first_run.embeddings)
    assert cache_miss_counts == [IMAGE_COUNT]


def test_only_changed_image_is_embedded_again(synthetic_dataset, first_run, cache_miss_counts):
    shutil.copy(next(synthetic_dataset.train.rglob("*.jpg")), Path("faces", first_run.paths[5]))
    second_run = kinbase.embed("faces", model="model.onnx")
    has_changed = (second_run.embeddings != first_run.embeddings).any(1)
    assert np.flatnonzero(has_changed).tolist() == [5]
    assert cache_miss_counts == [IMAGE_COUNT, 1]


@pytest.mark.parametrize("options", [{"input_scaling": "bgr,0,1"}, {"cache": False}])
def test_changed_options_miss_cache(first_run, cache_miss_counts, options):
    kinbase.embed("faces", model="model.onnx", **options)
    assert cache_miss_counts == [IMAGE_COUNT, IMAGE_COUNT]


def test_changed_weights_miss_cache(first_run, cache_miss_counts):
    other_network = graph_to_onnx(build_small_network(seed=1), 112, 112)
    Path("model.onnx").write_bytes(other_network.SerializeToString())
    kinbase.embed("faces", model="model.onnx")
    assert cache_miss_counts == [IMAGE_COUNT, IMAGE_COUNT]


def test_calibrated_model_inherits_cached_embeddings(
    synthetic_dataset, first_run, cache_miss_counts
):
    pairs = synthetic_dataset.pairs
    kinbase.calibrate(model="model.onnx", faces="faces", pairs=pairs, output="calibrated")
    second_run = kinbase.embed("faces", model="calibrated")
    np.testing.assert_array_equal(second_run.embeddings, first_run.embeddings)
    assert cache_miss_counts == [IMAGE_COUNT]


def corrupt_one_entry(database_path):
    with closing(sqlite3.connect(database_path)) as connection, connection:
        connection.execute("UPDATE entries SET value = zeroblob(257) WHERE rowid = 3")


def corrupt_whole_file(database_path):
    database_path.write_bytes(b"rubbish" * 999)


@pytest.mark.parametrize(
    ("corrupt", "expected_miss_count"), [(corrupt_one_entry, 1), (corrupt_whole_file, IMAGE_COUNT)]
)
def test_corrupt_cache_entries_are_recomputed(
    synthetic_dataset, cache_miss_counts, corrupt, expected_miss_count
):
    options = {"model": synthetic_dataset.network, "precision": "fp32"}
    expected = kinbase.embed(synthetic_dataset.val, **options).embeddings
    [database_path] = get_cache_directory().glob("*.sqlite")
    corrupt(database_path)
    actual = kinbase.embed(synthetic_dataset.val, **options).embeddings
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert cache_miss_counts == [IMAGE_COUNT, expected_miss_count]


def test_resized_images_are_not_reused_by_run_that_aligns(cli, synthetic_dataset):
    model = ("--model", synthetic_dataset.network)
    command = ("embed", synthetic_dataset.raw / "val", *model, "-o", "embeddings.npz")
    cli.get_json(*command, "--aligned")
    # This detector cannot be downloaded, so the error shows that the run needed detection.
    message = cli.expect_error(DownloadError, *command, "--detector", "retinaface_r50_v1")
    assert "retinaface_r50_v1" in message
