"""The recipe `fast`, which is fitted in closed form."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_same_direction, embed_crops, l2_normalize, load_crops
from insightface.model_zoo import get_model

import kinbase

WITHOUT_SELECTION = {"shrink": False, "fall_back": False}


@pytest.fixture(scope="module")
def finetune_fast(finetune):
    def run_fast_recipe(output, overrides=None, **options):
        return finetune(output, overrides, recipe="fast", precision="fp32", **options)

    return run_fast_recipe


def embed_directory(directory, model, cache):
    return kinbase.embed(directory, model=model, cache=cache, precision="fp32").embeddings


@pytest.fixture(scope="module", params=[True, False], ids=["with-mid-csv", "without-mid-csv"])
def fast_run(request, synthetic_dataset, finetune_fast, module_directory):
    """A fitted model, and its validation embeddings from the cache that the run filled."""
    has_relations = request.param
    training_root = module_directory / f"train-{has_relations}"
    ignore = None if has_relations else shutil.ignore_patterns("mid.csv")
    shutil.copytree(synthetic_dataset.train, training_root, ignore=ignore)
    directory = module_directory / f"fast-{has_relations}"
    return SimpleNamespace(
        directory=directory,
        result=finetune_fast(directory, train=training_root),
        cached_embeddings=embed_directory(synthetic_dataset.val, directory, cache=True),
        embeddings=embed_directory(synthetic_dataset.val, directory, cache=False),
    )


def test_projection_changes_embeddings(synthetic_dataset, fast_run):
    initial = embed_directory(synthetic_dataset.val, synthetic_dataset.network, cache=True)
    projected = fast_run.embeddings[:, :64]
    assert np.abs(l2_normalize(projected) - l2_normalize(initial)).max() > 0.1


def test_inherited_cache_equals_network_output(fast_run):
    assert_same_direction(fast_run.cached_embeddings, fast_run.embeddings)


def test_saved_model_reproduces_validation_auc(synthetic_dataset, fast_run):
    evaluation = kinbase.evaluate(
        track=1,
        model=fast_run.directory,
        faces=synthetic_dataset.val,
        pairs=synthetic_dataset.pairs,
        precision="fp32",
        report="report.html",
    )
    assert evaluation["auc"] == pytest.approx(fast_run.result["auc"], abs=1e-3)


def test_export_includes_projection(synthetic_dataset, fast_run):
    kinbase.export(fast_run.directory, output="fast.onnx")
    bgr_crops = load_crops(synthetic_dataset.val, 96)[..., ::-1]
    assert_same_direction(get_model("fast.onnx").get_feat(list(bgr_crops)), fast_run.embeddings)


def test_warm_cache_gives_same_fit_as_cold_cache(finetune_fast):
    cold_result = finetune_fast("cold", WITHOUT_SELECTION)
    warm_result = finetune_fast("warm", WITHOUT_SELECTION)
    assert warm_result["auc"] == cold_result["auc"] > cold_result["auc_before"]


@pytest.fixture(scope="module")
def unshrunk_run(finetune_fast, module_directory):
    directory = module_directory / "unshrunk"
    return SimpleNamespace(directory=directory, result=finetune_fast(directory, WITHOUT_SELECTION))


@pytest.fixture
def get_embedding_size(synthetic_dataset):
    crops = load_crops(synthetic_dataset.val, 2)
    return lambda model: embed_crops(model, crops).shape[1]


def test_pooled_features_can_be_disabled(finetune_fast, unshrunk_run, get_embedding_size):
    result = finetune_fast("projection-only", WITHOUT_SELECTION | {"traits": None})
    assert result["auc"] != unshrunk_run.result["auc"]
    assert get_embedding_size("projection-only") == 64
    assert get_embedding_size(unshrunk_run.directory) == 64 + 80


def test_fitted_model_can_be_fitted_again(finetune_fast, unshrunk_run, get_embedding_size):
    finetune_fast("refitted", WITHOUT_SELECTION, model=unshrunk_run.directory)
    assert get_embedding_size("refitted") == 64 + 80 + 16
