"""DataFrames, Series and arrays are accepted wherever a list or a file of predictions is."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import kinbase
from kinbase.errors import TableError

TRACK_1_OPTIONS = {"track": 1, "resamples": 0}


@pytest.fixture
def pairs_frame(synthetic_dataset):
    """The labelled pairs, with noisy scores in the column `noisy`."""
    frame = pd.read_csv(synthetic_dataset.pairs)
    return frame.assign(noisy=frame.label + np.random.default_rng(0).normal(size=len(frame)))


@pytest.fixture(params=["with_index", "without_index"])
def optionally_indexed_frame(request, pairs_frame):
    return pairs_frame if request.param == "with_index" else pairs_frame.drop(columns="index")


@pytest.fixture
def model_options(synthetic_dataset):
    return {"model": synthetic_dataset.model_directory, "faces": synthetic_dataset.val}


@pytest.fixture
def retrieval_frames(synthetic_dataset):
    return pd.read_csv(synthetic_dataset.probes), pd.read_csv(synthetic_dataset.gallery)


def compute_perfect_scores(probes, gallery):
    return (probes.fid.to_numpy()[:, None] == gallery.fid.to_numpy()).astype(float)


def test_pairs_frame_evaluates_like_csv(synthetic_dataset, pairs_frame, model_options):
    expected = kinbase.evaluate(pairs=synthetic_dataset.pairs, **model_options, **TRACK_1_OPTIONS)
    shuffled = pairs_frame.sample(frac=1, random_state=0)
    headerless = pd.DataFrame(pairs_frame[["p1", "p2", "ptype", "label"]].to_numpy())
    for frame in (pairs_frame, shuffled, pairs_frame.set_index("index")):
        assert kinbase.evaluate(pairs=frame, **model_options, **TRACK_1_OPTIONS) == expected
    actual = kinbase.evaluate(pairs=headerless, **model_options, **TRACK_1_OPTIONS)
    assert actual == {**expected, "label_column": "column 4"}


def test_retrieval_frames_evaluate_like_csv(synthetic_dataset, retrieval_frames, model_options):
    probes, gallery = retrieval_frames
    expected = kinbase.evaluate(
        track=3, probes=synthetic_dataset.probes, gallery=synthetic_dataset.gallery, **model_options
    )
    assert kinbase.evaluate(track=3, probes=probes, gallery=gallery, **model_options) == expected


def test_check_accepts_frame(synthetic_dataset, pairs_frame):
    [summary] = kinbase.check(synthetic_dataset.val, pairs_frame)["lists"]
    assert summary["rows"] == len(pairs_frame)


def test_pairs_frame_submits_like_csv(synthetic_dataset, pairs_frame, model_options):
    kinbase.submit(track=1, pairs=pairs_frame, output="actual.csv", **model_options)
    kinbase.submit(track=1, pairs=synthetic_dataset.pairs, output="expected.csv", **model_options)
    assert Path("actual.csv").read_text() == Path("expected.csv").read_text()


def test_invalid_cell_of_frame_is_named(pairs_frame, model_options):
    invalid_frame = pairs_frame.assign(label="maybe")
    with pytest.raises(TableError, match=r"DataFrame, line 2.*`label`.*'maybe'"):
        kinbase.evaluate(pairs=invalid_frame, **model_options, **TRACK_1_OPTIONS)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_array_and_list_are_matched_by_row_order(optionally_indexed_frame, is_shuffled):
    pairs = optionally_indexed_frame
    if is_shuffled:
        pairs = pairs.sample(frac=0.8, random_state=0)
    expected = pytest.approx(roc_auc_score(pairs.label, pairs.noisy))
    for scores in (pairs.noisy.to_numpy(), pairs.noisy.tolist()):
        assert kinbase.score(scores, pairs=pairs, **TRACK_1_OPTIONS)["auc"] == expected


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_series_and_frame_are_matched_by_index(optionally_indexed_frame, is_shuffled):
    pairs = optionally_indexed_frame
    if is_shuffled:
        pairs = pairs.sample(frac=0.8, random_state=0)
    expected = pytest.approx(roc_auc_score(pairs.label, pairs.noisy))
    scores_frame = pairs.rename(columns={"noisy": "score"}).sample(frac=1, random_state=1)
    for scores in (scores_frame.score, scores_frame):
        assert kinbase.score(scores, pairs=pairs, **TRACK_1_OPTIONS)["auc"] == expected


@pytest.mark.parametrize(
    "convert",
    [np.asarray, np.ndarray.tolist, lambda mask: list(mask.astype(np.int64))],
    ids=["boolean_array", "boolean_list", "numpy_integer_list"],
)
def test_booleans_and_integers_are_decisions(optionally_indexed_frame, convert):
    pairs = optionally_indexed_frame.sample(frac=0.8, random_state=0)
    decisions = (pairs.noisy > 0.5).to_numpy()
    result = kinbase.score(convert(decisions), pairs=pairs, **TRACK_1_OPTIONS)
    assert result["accuracy"] == pytest.approx((decisions == pairs.label).mean())
    assert result["auc"] is None


def test_labelled_frame_is_not_scored_against_itself(pairs_frame):
    with pytest.raises(TableError, match="list itself"):
        kinbase.score(pairs_frame.drop(columns="noisy"), pairs=pairs_frame, **TRACK_1_OPTIONS)


def test_array_of_wrong_length_is_rejected(pairs_frame):
    with pytest.raises(TableError, match=r"\b3 rows"):
        kinbase.score(np.ones(3), pairs=pairs_frame, **TRACK_1_OPTIONS)


def test_array_of_nan_is_rejected(pairs_frame):
    with pytest.raises(TableError, match=r"line 1.*NaN"):
        kinbase.score(np.full(len(pairs_frame), np.nan), pairs=pairs_frame, **TRACK_1_OPTIONS)


def test_score_matrix_and_ranking_are_accepted(retrieval_frames):
    probes, gallery = retrieval_frames
    perfect_scores = compute_perfect_scores(probes, gallery)
    for scores in (perfect_scores, perfect_scores - 0.5, np.argsort(-perfect_scores, 1)):
        assert kinbase.score(scores, track=3, probes=probes, gallery=gallery)["map"] == 1


def test_score_matrix_and_ranking_follow_row_order_of_frames(retrieval_frames):
    probes = retrieval_frames[0][::-1]
    gallery = retrieval_frames[1].sample(frac=1, random_state=0)
    perfect_scores = compute_perfect_scores(probes, gallery)
    for scores in (perfect_scores, np.argsort(-perfect_scores, 1)):
        assert kinbase.score(scores, track=3, probes=probes, gallery=gallery)["map"] == 1
