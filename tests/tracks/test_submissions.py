"""Each track's submission, against scores that are computed with Pillow and ONNX Runtime."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import l2_normalize, read_csv
from reference_embeddings import compute_reference_cosines, compute_reference_embeddings

from kinbase.errors import DatasetError, ImageError, NotCalibratedError, OutputConflictError


@pytest.fixture(scope="module")
def embeddings(synthetic_dataset):
    return compute_reference_embeddings(synthetic_dataset.network, synthetic_dataset.val)


@pytest.fixture
def submit_command(synthetic_dataset):
    return ("submit", "--faces", synthetic_dataset.val, "--precision", "fp32")


@pytest.fixture
def pair_rows(synthetic_dataset):
    """The rows of `test.csv`: 40 pairs twice, with an index that descends from 1000 to 842."""
    rows = read_csv(synthetic_dataset.pairs)[:40] * 2
    lines = [f"{1000 - 2 * index},{row['p1']},{row['p2']},fs\n" for index, row in enumerate(rows)]
    Path("test.csv").write_text("".join(["index,p1,p2,ptype\n", *lines]))
    return rows


@pytest.fixture
def track_1_command(submit_command, pair_rows):
    return (*submit_command, "--track", 1, "--pairs", "test.csv")


def test_track_1_keeps_repeated_pairs_and_list_index(
    cli, synthetic_dataset, embeddings, pair_rows, track_1_command
):
    result = cli.get_json(*track_1_command, "--model", synthetic_dataset.model_directory)
    is_kin = compute_reference_cosines(embeddings, pair_rows)[::-1] >= result["threshold"]
    assert 0 < is_kin.sum() < 80
    expected_lines = [f"{842 + 2 * index},{int(label)}" for index, label in enumerate(is_kin)]
    with zipfile.ZipFile("submissions/track1.zip") as archive:
        assert archive.namelist() == ["predictions.csv"]
        lines = archive.read("predictions.csv").decode().splitlines()
    assert lines == ["index,label", *expected_lines]


def test_track_1_writes_raw_scores_in_index_order(
    cli, synthetic_dataset, embeddings, pair_rows, track_1_command
):
    model = ("--model", synthetic_dataset.model_directory)
    cli.get_json(*track_1_command, *model, "--scores", "scores.csv")
    scores = [float(row["score"]) for row in read_csv("scores.csv")]
    assert scores == pytest.approx(compute_reference_cosines(embeddings, pair_rows)[::-1], abs=1e-5)


def test_uncalibrated_model_needs_threshold(cli, synthetic_dataset, track_1_command):
    command = (*track_1_command, "--model", synthetic_dataset.network)
    assert "kinbase calibrate" in cli.expect_error(NotCalibratedError, *command)


def test_explicit_threshold_replaces_calibration(cli, synthetic_dataset, track_1_command):
    command = (*track_1_command, "--model", synthetic_dataset.network, "--threshold", -1)
    assert "80 of them kin" in cli.get_stdout(*command)


def test_track_2_applies_separate_threshold_to_mean_parent_score(
    cli, synthetic_dataset, embeddings, submit_command
):
    command = (*submit_command, "--model", synthetic_dataset.model_directory, "-o", "output.csv")
    pair_result = cli.get_json(*command, "--track", 1, "--pairs", synthetic_dataset.pairs)
    result = cli.get_json(*command, "--track", 2, "--triplets", synthetic_dataset.triplets)
    rows = read_csv(synthetic_dataset.triplets)
    father_scores = compute_reference_cosines(embeddings, rows, "father", "child")
    mother_scores = compute_reference_cosines(embeddings, rows, "mother", "child")
    expected = (father_scores + mother_scores) / 2 >= result["threshold"]
    assert result["threshold"] != pair_result["threshold"]
    assert [row["label"] == "1" for row in read_csv("output.csv")] == expected.tolist()


@pytest.mark.parametrize("aggregate", ["mean", "max", "mean-embedding"])
def test_track_3_ranks_whole_gallery(cli, synthetic_dataset, embeddings, submit_command, aggregate):
    lists = ("--probes", synthetic_dataset.probes, "--gallery", synthetic_dataset.gallery)
    options = ("--model", synthetic_dataset.network, "--aggregate", aggregate, "-o", "ranking.csv")
    cli.get_json(*submit_command, "--track", 3, *lists, *options)
    gallery_rows = read_csv(synthetic_dataset.gallery)
    gallery = l2_normalize(np.array([embeddings[row["path"]] for row in gallery_rows]))
    rankings = np.loadtxt("ranking.csv", int, delimiter=",")
    for probe, ranking in zip(read_csv(synthetic_dataset.probes), rankings, strict=True):
        probe_paths = [path for path in embeddings if path.startswith(probe["path"])]
        probe_embeddings = np.array([embeddings[path] for path in probe_paths])
        cosines = l2_normalize(probe_embeddings) @ gallery.T
        expected_scores = {
            "mean": cosines.mean(0),
            "max": cosines.max(0),
            "mean-embedding": gallery @ probe_embeddings.mean(0),
        }[aggregate]
        assert sorted(ranking) == list(range(len(gallery)))
        assert np.diff(expected_scores[ranking]).max() < 1e-5


def test_kaggle_submission_has_pairs_and_rescaled_cosines(
    cli, synthetic_dataset, embeddings, submit_command
):
    rows = read_csv(synthetic_dataset.pairs)[:10]
    pair_names = [f"{row['p1']}-{row['p2']}" for row in rows]
    lines = ["img_pair,is_related\n", *(f"{name},0\n" for name in pair_names)]
    Path("sample.csv").write_text("".join(lines))
    track = ("--track", "kaggle", "--pairs", "sample.csv")
    cli.get_json(*submit_command, *track, "--model", synthetic_dataset.network)
    submission = read_csv("submissions/kaggle.csv")
    expected = (1 + compute_reference_cosines(embeddings, rows)) / 2
    assert [row["img_pair"] for row in submission] == pair_names
    assert [float(row["is_related"]) for row in submission] == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def command_without_network(synthetic_dataset, monkeypatch):
    """A submission from `faces`, a copy of the validation faces. Loading the network fails."""
    monkeypatch.setattr("kinbase.embedding.encoder.CropEncoder.load", None)
    shutil.copytree(synthetic_dataset.val, "faces")
    track = ("--track", 1, "--pairs", synthetic_dataset.pairs)
    return ("submit", *track, "--model", synthetic_dataset.model_directory, "--faces", "faces")


@pytest.mark.parametrize("damage", ["empty", "text", "truncated"])
def test_unreadable_image_fails_before_network_loads(
    cli, synthetic_dataset, command_without_network, damage
):
    image_name = read_csv(synthetic_dataset.pairs)[-1]["p2"]
    path = Path("faces", image_name)
    path.write_bytes({"empty": b"", "text": b"text", "truncated": path.read_bytes()[:900]}[damage])
    assert image_name in cli.expect_error(ImageError, *command_without_network)
    assert not Path("submissions").exists()


def test_missing_image_fails_before_network_loads(cli, synthetic_dataset, command_without_network):
    image_name = read_csv(synthetic_dataset.pairs)[-1]["p2"]
    Path("faces", image_name).unlink()
    assert image_name in cli.expect_error(DatasetError, *command_without_network)
    assert not Path("submissions").exists()


def test_submission_cannot_overwrite_its_list(cli, synthetic_dataset, command_without_network):
    command = (*command_without_network, "-o", synthetic_dataset.pairs)
    assert "pairs.csv" in cli.expect_error(OutputConflictError, *command)
