"""Embedding and detection on a GPU, against the CPU in fp32."""

import numpy as np
import pytest
from helpers import assert_same_direction, l2_normalize
from skimage import data

import kinbase
from kinbase import concurrency
from kinbase.io.decoding import UnreadableImageError

OPTIONS = {"aligned": True, "cache": False}
CPU_OPTIONS = {"device": "cpu", "engine": "torch", "precision": "fp32"}


@pytest.fixture(params=["small", "iresnet", "sface", "mobilefacenet"])
def network(request, synthetic_dataset):
    if request.param == "small":
        return synthetic_dataset.network
    if request.param == "mobilefacenet":
        return request.getfixturevalue("published_models") / "mobilefacenet"
    return request.getfixturevalue(request.param)


def embed_images(images, network, **options):
    return kinbase.embed(images, model=network, **OPTIONS, **options).embeddings


def test_fp32_embeddings_equal_those_of_cpu(crops, network, replayed_graphs):
    actual = embed_images(crops, network, device="cuda", precision="fp32", batch_size=5)
    assert_same_direction(actual, embed_images(crops, network, **CPU_OPTIONS))
    assert len(replayed_graphs) == 4  # of six full batches and a partial one


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_embeddings_are_close_to_those_of_cpu(crops, network, precision):
    actual = embed_images(crops, network, device="cuda", precision=precision, batch_size=5)
    expected = embed_images(crops, network, **CPU_OPTIONS)
    assert (l2_normalize(actual) * l2_normalize(expected)).sum(1).min() > 0.99


def test_replay_equals_eager_call(crops, iresnet, replayed_graphs):
    model = kinbase.load(iresnet, device="cuda", **OPTIONS)
    eager, *_, replayed = (model.embed(crops).embeddings for _ in range(4))
    assert replayed_graphs
    assert np.array_equal(replayed, eager)


@pytest.mark.parametrize("detector_name", ["mobilenet0.25_Final.pth", "det_500m.onnx"])
def test_detected_faces_equal_those_of_cpu(synthetic_dataset, published_models, detector_name):
    photo = data.astronaut()
    photos = [np.roll(photo, 20 * index, axis=1) for index in range(5)]
    options = {"model": synthetic_dataset.network, "detector": published_models / detector_name}
    options |= {"all_faces": True, "cache": False, "batch_size": 1}
    actual = kinbase.embed(photos, device="cuda", precision="fp32", **options)
    expected = kinbase.embed(photos, **CPU_OPTIONS, **options)
    assert len(expected.boxes) == 5
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1)
    assert np.abs(l2_normalize(actual.embeddings) - l2_normalize(expected.embeddings)).max() < 0.01


def test_quick_run_names_every_unreadable_image(synthetic_dataset, monkeypatch, tmp_path):
    monkeypatch.setattr(concurrency, "_MIN_ITEMS_FOR_PROCESSES", 1)
    monkeypatch.setattr(concurrency, "_MIN_WORKER_COUNT", 1)
    damaged_paths = [tmp_path / "first.jpg", tmp_path / "second.jpg"]
    for path in damaged_paths:
        path.write_text(path.name)
    with pytest.raises(UnreadableImageError, match=r"first\.jpg.*second\.jpg"):
        embed_images([synthetic_dataset.val, *damaged_paths], synthetic_dataset.network)
