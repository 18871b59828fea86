"""Long lists take bounded memory, and a search that cannot fit is rejected at once."""

import tracemalloc
from pathlib import Path

import numpy as np

import kinbase
from kinbase.data.trials.reading import read_pairs
from kinbase.errors import LimitExceededError
from kinbase.matching.neighbors import find_top_matches


def measure_peak_bytes(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_repeated_paths_are_stored_once():
    row_count = 30_000
    path = "F0001/MID1/P00001_face0.jpg"
    Path("pairs.csv").write_text("p1,p2,ptype,label\n" + f"{path},{path},fs,1\n" * row_count)
    assert measure_peak_bytes(read_pairs, "pairs.csv") < 300 * row_count


def test_nearest_does_not_hold_all_cosines():
    rng = np.random.default_rng(0)
    probes = rng.normal(size=(12_000, 4))
    gallery = rng.normal(size=(500, 4))
    all_cosines_bytes = 4 * len(probes) * len(gallery)
    assert measure_peak_bytes(find_top_matches, probes, gallery, 1) < all_cosines_bytes / 2


def test_nearest_keeps_the_order_of_many_probes():
    gallery = np.random.default_rng(0).normal(size=(2500, 16))
    indices, _ = kinbase.nearest(gallery[::-1], gallery, 1)
    assert indices[::-1, 0].tolist() == list(range(2500))


def test_oversized_search_is_rejected_before_the_model_is_loaded(cli):
    rows = "".join(f"{index}.jpg,F{index}\n" for index in range(20_000))
    Path("list.csv").write_text(f"path,fid\n{rows}")
    lists = ("--probes", "list.csv", "--gallery", "list.csv")
    command = ("submit", "--track", 3, "--model", "absent.npz", *lists)
    assert "lists of 10,000 or fewer" in cli.expect_error(LimitExceededError, *command)
