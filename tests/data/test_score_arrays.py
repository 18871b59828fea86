"""Predictions that a caller passes as NumPy arrays."""

from pathlib import Path

import numpy as np
import pytest

from kinbase.data.table_sources import to_score_source
from kinbase.data.trials.predictions import read_predictions
from kinbase.data.trials.reading import read_pairs, read_retrieval_list
from kinbase.data.trials.retrieval_scores import read_retrieval_scores
from kinbase.errors import TableError


@pytest.fixture
def read_pair_array():
    """Return a function that reads an array against three pairs with the indices 7, 3 and 5."""
    Path("pairs.csv").write_text("index,p1,p2\n7,a.jpg,b.jpg\n3,a.jpg,c.jpg\n5,b.jpg,c.jpg\n")
    trial_list = read_pairs("pairs.csv")
    return lambda values: read_predictions(to_score_source(np.array(values)), trial_list)


@pytest.fixture
def read_search_array():
    """Return a function that reads an array against probes 1, 0 and gallery images 2, 0, 1."""
    Path("probes.csv").write_text("index,path\n1,a.jpg\n0,b.jpg\n")
    Path("gallery.csv").write_text("index,path\n2,c.jpg\n0,d.jpg\n1,e.jpg\n")
    probes = read_retrieval_list("probes.csv")
    gallery = read_retrieval_list("gallery.csv")
    return lambda values: read_retrieval_scores(to_score_source(np.array(values)), probes, gallery)


def test_array_follows_the_file_order_of_the_list(read_pair_array):
    assert read_pair_array([0.7, 0.3, 0.5]).values.tolist() == [0.3, 0.5, 0.7]


@pytest.mark.parametrize(("dtype", "expected"), [(int, True), (bool, True), (float, False)])
def test_dtype_distinguishes_decisions_from_scores(read_pair_array, dtype, expected):
    assert read_pair_array(np.array([1, 0, 1], dtype)).are_decisions == expected


def test_first_of_two_columns_is_the_index(read_pair_array):
    assert read_pair_array([[5, 0.5], [7, 0.7], [3, 0.3]]).values.tolist() == [0.3, 0.5, 0.7]


@pytest.mark.parametrize("values", [[0.1, np.nan, 0.3], [0.1, np.inf, 0.3], [1, 2, 0]])
def test_invalid_value_is_reported_with_its_row(read_pair_array, values):
    with pytest.raises(TableError, match="line 2"):
        read_pair_array(values)


def test_score_matrix_is_sorted_by_index_on_both_axes(read_search_array):
    scores = read_search_array([[12.0, 10.0, 11.0], [2.0, 0.0, 1.0]])
    assert scores.tolist() == [[0, 1, 2], [10, 11, 12]]


def test_integer_matrix_ranks_positions_in_the_gallery(read_search_array):
    assert read_search_array([[0, 1, 2], [2, 1, 0]]).tolist() == [[-1, 0, -2], [-1, -2, 0]]


def test_ranking_must_be_a_permutation(read_search_array):
    with pytest.raises(TableError, match="0 to 2"):
        read_search_array([[0, 1, 2], [1, 1, 0]])
