"""`explain` and `evaluate --mask`, on a network that reads nothing but the mouth."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import export_onnx, read_csv
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import nn

import kinbase
from kinbase.errors import ArgumentError, OutputConflictError, UnsupportedModelError

ROWS = slice(86, 100)
COLUMNS = slice(40, 72)
OPTIONS = {"input_scaling": "rgb,127.5,127.5", "precision": "fp32", "aligned": True}


@pytest.fixture(scope="module")
def mouth_network(tmp_path_factory):
    torch.manual_seed(0)
    layer = nn.Conv2d(3, 64, 112, bias=False)
    window = torch.zeros(112, 112)
    window[ROWS, COLUMNS] = 1
    layer.weight.data *= window
    path = tmp_path_factory.mktemp("mouth_network") / "mouth.onnx"
    export_onnx(nn.Sequential(layer, nn.Flatten()).eval(), path)
    return path


@pytest.fixture
def photos(synthetic_dataset):
    return sorted(synthetic_dataset.val.glob("F0021/MID1/*.jpg"))


def test_maps_are_zero_beyond_the_patches_that_touch_the_mouth(mouth_network, photos):
    result = kinbase.explain(*photos, model=mouth_network, **OPTIONS)
    for drops in np.array(result["maps"]):
        assert np.abs(drops[:66]).max() < 1e-5  # the first patch to reach row 86 starts there
        assert np.abs(drops[:, :22]).max() < 1e-5
        row, column = np.unravel_index(drops.argmax(), drops.shape)
        assert 77 <= row < 112 and 33 <= column < 79
        assert drops.max() > 0.02
    assert result["regions"]["eyes"] == pytest.approx(0, abs=1e-5)
    assert result["regions"]["nose"] == pytest.approx(0, abs=1e-5)
    assert result["regions"]["mouth"] > 0.01


def test_score_equals_that_of_verify(fine_tuned_model, photos):
    expected = kinbase.verify(*photos, model=fine_tuned_model)["score"]
    actual = kinbase.explain(*photos, model=fine_tuned_model)["score"]
    assert actual == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("name", ["map.png", "map.pdf"])
def test_picture_replaces_only_an_earlier_picture(cli, synthetic_dataset, photos, name):
    command = ("explain", *photos, "--model", synthetic_dataset.network, "-o", name)
    cli.get_stdout(*command)
    cli.get_stdout(*command)
    Image.open(photos[0]).save(name)
    content = Path(name).read_bytes()
    cli.expect_error(OutputConflictError, *command)
    assert Path(name).read_bytes() == content


def test_directory_of_photos_is_refused(mouth_network, photos):
    with pytest.raises(ArgumentError, match="`a` must be one photo"):
        kinbase.explain(photos[0].parent, photos[0], model=mouth_network)


def test_only_masking_the_mouth_changes_the_auc(mouth_network, synthetic_dataset):
    lists = {"track": 1, "pairs": synthetic_dataset.pairs, "model": mouth_network, **OPTIONS}
    result = kinbase.evaluate(
        **lists, faces=synthetic_dataset.val, mask=["eyes", "mouth"], resamples=50
    )
    for path in synthetic_dataset.val.rglob("*.jpg"):
        pixels = np.array(Image.open(path))
        pixels[82:104, 32:80] = pixels.mean((0, 1)).round()
        masked_path = Path("masked", path.relative_to(synthetic_dataset.val))
        masked_path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(masked_path, "PNG")
    kinbase.evaluate(**lists, faces="masked", scores="scores.csv", resamples=0)
    expected = roc_auc_score(
        [int(row["label"]) for row in read_csv(synthetic_dataset.pairs)],
        [float(row["score"]) for row in read_csv("scores.csv")],
    )
    eyes, mouth = result["by_mask"].values()
    assert (eyes["auc"], eyes["auc_change"]) == pytest.approx((result["auc"], 0), abs=1e-4)
    assert mouth["auc"] == pytest.approx(expected, abs=2e-3)
    assert mouth["auc_change"] == pytest.approx(expected - result["auc"], abs=2e-3)
    low, high = mouth["intervals"]["auc_change"]
    assert low < mouth["auc_change"] < high


def test_embeddings_file_cannot_be_masked(synthetic_dataset):
    kinbase.embed(synthetic_dataset.val, model=synthetic_dataset.network, output="val.npz")
    with pytest.raises(UnsupportedModelError):
        kinbase.evaluate(track=1, model="val.npz", pairs=synthetic_dataset.pairs, mask="eyes")
