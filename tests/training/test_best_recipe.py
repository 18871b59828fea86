"""The recipe `best`: a trained tail, relative updates and pooled features."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_direction,
    embed_crops,
    export_onnx,
    l2_normalize,
    load_crops,
    randomize_batch_norm,
    to_nchw,
)
from insightface.model_zoo import get_model
from torch import nn

import kinbase
from kinbase.backends.torch_network import GraphModule
from kinbase.errors import RecipeError
from kinbase.models.loading import load_model


@pytest.fixture(scope="module")
def finetune_best(finetune, short_best_overrides):
    def run_best_recipe(output, overrides=None, **options):
        all_overrides = short_best_overrides | (overrides or {})
        return finetune(output, all_overrides, recipe="best", precision="fp32", **options)

    return run_best_recipe


@pytest.fixture(scope="module")
def best_run(synthetic_dataset, finetune_best, module_directory):
    directory = module_directory / "best"
    result = finetune_best(directory, {"shrink": False}, val_triplets=synthetic_dataset.triplets)
    return SimpleNamespace(directory=directory, result=result)


def compute_activations(model, output_name, crops):
    graph = load_model(model).backbone.graph.extract_subgraph("data", [output_name])
    return GraphModule(graph).eval()(torch.from_numpy(to_nchw(crops)))[0]


def test_training_improves_auc(best_run):
    assert best_run.result["auc"] > best_run.result["auc_before"] + 0.02


@pytest.mark.parametrize(("output_name", "is_frozen"), [("prelu2", True), ("embedding", False)])
def test_only_the_tail_changes(synthetic_dataset, best_run, output_name, is_frozen):
    crops = load_crops(synthetic_dataset.val, 8)
    initial = compute_activations(synthetic_dataset.network, output_name, crops)
    trained = compute_activations(best_run.directory, output_name, crops)
    assert torch.allclose(initial, trained, atol=1e-4) == is_frozen


@pytest.mark.parametrize(("track", "task"), [(1, "pairs"), (2, "triplets")])
def test_saved_model_reproduces_validation_auc(synthetic_dataset, best_run, track, task):
    evaluation = kinbase.evaluate(
        track=track,
        model=best_run.directory,
        faces=synthetic_dataset.val,
        resamples=0,
        precision="fp32",
        **{task: getattr(synthetic_dataset, task)},
    )
    assert evaluation["auc"] == pytest.approx(best_run.result[task]["auc"], abs=2e-3)


def test_export_includes_pooled_features(synthetic_dataset, best_run):
    kinbase.export(best_run.directory, output="best.onnx")
    crops = load_crops(synthetic_dataset.val, 16)
    exported_embeddings = get_model("best.onnx").get_feat(list(crops[..., ::-1]))
    assert_same_direction(exported_embeddings, embed_crops(best_run.directory, crops))
    feature_norms = np.linalg.norm(exported_embeddings[:, 64:], axis=1)
    assert feature_norms == pytest.approx(0.85, abs=1e-4)


def test_tail_deeper_than_network_is_rejected(finetune_best):
    with pytest.raises(RecipeError, match=r"`tail\.blocks` is 9.*only 3"):
        finetune_best("model", {"tail.blocks": 9})


TWO_VIEW_OVERRIDES = {"tail.blocks": 2, "tail.views": 2, "augmentation.color_jitter": 0.3}


@pytest.fixture(scope="module")
def two_view_run(finetune_best, snapshot_run, module_directory):
    directory = module_directory / "two-views"
    snapshot_directory = module_directory / "two-views-step-4"
    with snapshot_run(4, snapshot_directory):
        finetune_best(directory, TWO_VIEW_OVERRIDES, device="cpu")
    network = (directory / "network.onnx").read_bytes()
    return SimpleNamespace(network=network, snapshot_directory=snapshot_directory)


def test_run_with_stored_views_resumes_to_same_network(finetune_best, two_view_run):
    directory = two_view_run.snapshot_directory
    finetune_best(directory, TWO_VIEW_OVERRIDES, device="cpu", resume=True)
    assert (directory / "network.onnx").read_bytes() == two_view_run.network


def test_augmented_view_changes_network(finetune_best, two_view_run):
    finetune_best("one-view", TWO_VIEW_OVERRIDES | {"tail.views": 1}, device="cpu")
    assert Path("one-view/network.onnx").read_bytes() != two_view_run.network


def export_equivalent_networks(crops, scale):
    """Write original.onnx, and rescaled.onnx, which computes the same with rescaled weights."""
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(3, 8, 8, 8, bias=False), nn.BatchNorm2d(8), nn.PReLU(8)),
        *(nn.Conv2d(8, 12, 3, 2, bias=False), nn.BatchNorm2d(12), nn.PReLU(12)),
        *(nn.Flatten(), nn.Linear(432, 24), nn.BatchNorm1d(24, eps=1e-12)),
    )
    network = randomize_batch_norm(network, to_nchw(crops, 127.5, 127.5))
    export_onnx(network, "original.onnx")

    rng = np.random.default_rng(0)
    channel_scales = torch.tensor(scale * rng.uniform(0.2, 5, 12)).float()
    output_scales = torch.tensor(scale * rng.uniform(0.2, 5, 24)).float()
    channel_norm, _, _, linear, output_norm = network[4:]
    channel_norm.weight *= channel_scales
    channel_norm.bias *= channel_scales
    linear.weight *= output_scales[:, None] / channel_scales.repeat_interleave(36)
    linear.bias *= output_scales
    output_norm.running_mean *= output_scales
    output_norm.running_var *= output_scales**2
    export_onnx(network, "rescaled.onnx")


@pytest.mark.parametrize("scale", [1e-3, 1e4])
def test_training_is_invariant_to_weight_rescaling(synthetic_dataset, finetune_best, scale):
    export_equivalent_networks(load_crops(synthetic_dataset.train, 32), scale)
    validation_crops = load_crops(synthetic_dataset.val, 16)

    def train_and_compare_faces(name):
        result = finetune_best(name, model=f"{name}.onnx", input_scaling="rgb,127.5,127.5")
        embeddings = l2_normalize(embed_crops(name, validation_crops))
        return SimpleNamespace(
            losses=[record["loss"] for record in result["history"][1:]],
            interpolation_weights=result["kept"],
            cosines=embeddings @ embeddings.T,
        )

    original = train_and_compare_faces("original")
    rescaled = train_and_compare_faces("rescaled")
    assert original.losses[-1] < 0.8 * original.losses[0]
    assert original.interpolation_weights != {"network": 0, "traits": 0}
    assert rescaled.losses == pytest.approx(original.losses, rel=5e-3)
    assert rescaled.interpolation_weights == original.interpolation_weights
    np.testing.assert_allclose(original.cosines, rescaled.cosines, atol=5e-3)
