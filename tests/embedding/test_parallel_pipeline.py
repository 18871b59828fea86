"""Hashing and decoding on several cores, and queued batches, give the results of one thread."""

import os
import shutil
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import write_csv

import kinbase
from kinbase import concurrency
from kinbase.alignment import chunked_decoding, parallel_cropping, parallel_warping
from kinbase.backends.runner import Runner
from kinbase.detection.geometry import ARCFACE_TEMPLATE
from kinbase.io.decoding import DecodedImage, UnreadableImageError


def enable_two_workers(monkeypatch):
    monkeypatch.setattr(concurrency, "get_worker_count", lambda: 2)
    monkeypatch.setattr(concurrency, "_MIN_WORKER_COUNT", 2)
    monkeypatch.setattr(concurrency, "_MIN_ITEMS_FOR_PROCESSES", 1)
    monkeypatch.setattr(parallel_cropping, "_IMAGES_PER_TASK", 16)
    monkeypatch.setattr(Runner, "is_asynchronous", True)


@pytest.fixture
def embed_faces(synthetic_dataset):
    """Return a function that embeds `faces`, a relative path to a copy of the validation set."""
    shutil.copytree(synthetic_dataset.val, "faces")
    options = {"aligned": True, "cache": False, "device": "cpu", "batch_size": 8}
    return lambda: kinbase.embed("faces", model=synthetic_dataset.network, **options)


def test_results_come_from_other_processes_in_order(monkeypatch):
    enable_two_workers(monkeypatch)
    results = list(concurrency.map_in_processes(lambda item: (item, os.getpid()), range(9)))
    assert [item for item, _ in results] == list(range(9))
    assert os.getpid() not in {process_id for _, process_id in results}


def test_main_process_takes_over_if_workers_cannot_write(monkeypatch, tmp_path):
    enable_two_workers(monkeypatch)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert list(concurrency.map_in_processes(abs, [-1, -2, -3])) == [1, 2, 3]


def test_workers_give_the_same_embeddings(embed_faces, monkeypatch):
    expected = embed_faces()
    enable_two_workers(monkeypatch)
    monkeypatch.setattr(chunked_decoding, "DecodedImage", None)  # only in this process
    actual = embed_faces()
    assert actual.paths == expected.paths
    assert np.array_equal(actual.embeddings, expected.embeddings)


def test_workers_name_every_unreadable_image(embed_faces, monkeypatch):
    enable_two_workers(monkeypatch)
    for name in ("A.jpg", "Z.jpg"):
        Path("faces", name).write_text(name)
    with pytest.raises(UnreadableImageError, match=r"A\.jpg.*Z\.jpg"):
        embed_faces()


def test_photos_are_warped_in_threads_and_returned_in_order(monkeypatch):
    monkeypatch.setattr(parallel_warping, "get_worker_count", lambda: 4)
    photos = {key: DecodedImage(np.zeros((600, 800, 3), np.uint8)) for key in "dbca"}
    all_threads_running = threading.Barrier(len(photos), timeout=10)

    def wait_for_other_threads(key):
        all_threads_running.wait()
        return key

    assert parallel_warping.map_over_images(wait_for_other_threads, photos) == [*"dbca"]


def test_threads_write_the_same_aligned_directory(monkeypatch):
    Path("photos").mkdir()
    rng = np.random.default_rng(0)
    columns = [f"{axis}{number}" for number in range(1, 6) for axis in "xy"]
    rows = []
    for index in range(4):
        cv2.imwrite(f"photos/{index}.jpg", rng.integers(256, size=(400, 600, 3), dtype=np.uint8))
        coordinates = ((index + 1) * ARCFACE_TEMPLATE).ravel()
        rows.append({"path": f"{index}.jpg", **dict(zip(columns, coordinates, strict=True))})
    write_csv("landmarks.csv", rows)

    def align_photos(worker_count):
        monkeypatch.setattr(parallel_warping, "get_worker_count", lambda: worker_count)
        output_directory = Path(f"aligned-{worker_count}")
        kinbase.align("photos", output_directory, landmarks="landmarks.csv")
        return {path.name: path.read_bytes() for path in output_directory.iterdir()}

    assert align_photos(4) == align_photos(1)


def test_threads_decode_photos_in_order_and_report_unreadable_ones(monkeypatch):
    monkeypatch.setattr(chunked_decoding, "get_worker_count", lambda: 6)
    photos = np.random.default_rng(0).integers(256, size=(7, 200, 200, 3), dtype=np.uint8)
    paths = [f"{index}.png" for index in range(len(photos))]
    for path, photo in zip(paths, photos, strict=True):
        cv2.imwrite(path, photo[..., ::-1])
    Path(paths[3]).write_text("damaged")
    failed_indices = []
    [chunk] = chunked_decoding.decode_in_chunks(
        paths, lambda index, _: failed_indices.append(index)
    )
    assert failed_indices == [3]
    assert list(chunk) == [0, 1, 2, 4, 5, 6]
    assert all(np.array_equal(image.get_pixels(), photos[index]) for index, image in chunk.items())
