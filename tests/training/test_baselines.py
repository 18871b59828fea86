"""The recipes `teamcnu`, `facornet` and `kfc`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from kinbase.models.loading import load_model
from kinbase.training.components import load_component
from kinbase.training.data.training_set import TrainingPairs, TrainingSet
from kinbase.training.objectives.teamcnu import compute_pair_info_nce
from kinbase.training.recipe_loading import load_recipe
from kinbase.training.samplers.kin_pairs import KinPairsSampler

SHORT_RUN = {"epochs": 2, "sampler.steps_per_epoch": 3, "batch_size": 16, "fall_back": False}


def test_info_nce_equals_its_definition():
    vectors = np.random.default_rng(0).normal(size=(6, 4))
    temperatures = np.array([0.1, 0.2, 0.3] * 2)
    margins = np.linspace(-0.2, 0.3, 6)
    normalized = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    expected_losses = []
    for anchor, partner in enumerate([3, 4, 5, 0, 1, 2]):
        cosines = normalized @ normalized[anchor]
        cosines[partner] -= margins[anchor]
        terms = np.exp(cosines / temperatures)
        expected_losses.append(-np.log(terms[partner] / np.delete(terms, anchor).sum()))
    loss = compute_pair_info_nce(*map(torch.from_numpy, (vectors, temperatures, margins)))
    assert loss.item() == pytest.approx(np.mean(expected_losses))


def test_kin_pairs_batch_has_listed_kin_pairs_of_distinct_families():
    images = np.arange(15)
    kin_rows = [(first, first + step) for first in images[::3] for step in (1, 2)]
    pairs = TrainingPairs(
        rows=np.array([*kin_rows, (0, 14)]),
        labels=np.array([1] * 10 + [0]),
        types=np.array(["bb", "gfgs"] * 5 + ["bb"]),
    )
    training_set = TrainingSet([""] * 15, images // 3, images, pairs)
    sampler = KinPairsSampler(training_set, 8, KinPairsSampler.Options(steps_per_epoch=20))
    batches = sampler.epoch(np.random.default_rng(0))
    assert len(batches) == 20
    for batch in batches:
        left, right = batch.rows.reshape(2, 4)
        assert len(set(left // 3)) == 4
        assert set(zip(left, right, strict=True)) <= set(kin_rows)
        assert batch.relations.tolist() == np.where(right - left == 1, 0, -1).tolist()


def test_teamcnu_stores_its_head_and_scores_by_cosine(finetune):
    result = finetune("model", SHORT_RUN | {"tail.blocks": 1}, recipe="teamcnu")
    model = load_model("model")
    assert result["pairs"]["rule"] == "best accuracy"
    assert model.scorer.name == "cosine"
    assert model.objective.weights["projection.3.weight"].shape == (128, 256)


def build_objective(recipe_name, groups=(0, 1, 2, -1, 0, 1)):
    """Return an objective for 3 pairs, with embeddings of 16 numbers and 24×2×2 maps."""
    torch.manual_seed(0)
    training_set = TrainingSet(
        [""] * 6,
        np.arange(6) % 3,
        np.arange(6),
        attributes={"group": np.array(groups)},
        feature_map_shapes={"last_map": (24, 2, 2)},
    )
    objective_class, options = load_component(load_recipe(recipe_name), "objective")
    return objective_class(training_set, 16, options)


@pytest.mark.parametrize("recipe_name", ["teamcnu", "facornet", "kfc"])
def test_loss_reads_no_tensor_values(recipe_name):
    objective = build_objective(recipe_name).to("meta")
    with torch.device("meta"):  # whose tensors have no values, as during a CUDA graph's capture
        maps = {name: torch.empty(6, 24, 2, 2) for name in objective.needs_feature_maps}
        inputs = (torch.empty(6, 16), torch.arange(6))
    losses = objective(*inputs, **maps)
    assert objective.capturable
    assert (sum(losses.values()) if isinstance(losses, dict) else losses).is_meta


def test_facornet_score_follows_its_description():
    objective = build_objective("facornet").requires_grad_(False)
    objective.query.weight *= 30  # so that the attention is far from uniform
    objective.key.weight *= 30
    objective.channel_projection.weight *= 10
    embeddings = torch.randn(2, 16)
    last_map = torch.randn(2, 24, 2, 2)

    maps = [objective.adapter(face_map.reshape(24, 4).T) for face_map in last_map]
    maps = [positions / positions.norm(dim=1, keepdim=True) for positions in maps]
    vectors = [embedding / embedding.norm() for embedding in embeddings]
    stacked = torch.hstack(maps)
    spatial_attention = (objective.query(stacked) @ objective.key(stacked).T).softmax(1)
    projected = objective.channel_projection(torch.cat(vectors))
    channel_attention = (-projected.outer(projected)).softmax(1)
    fused = []
    for vector, positions, value_layer in zip(vectors, maps, objective.values, strict=True):
        spatial = (spatial_attention @ value_layer(positions) + positions).mean(0)
        channel = channel_attention @ vector + vector
        gates = objective.gate(torch.cat([channel, spatial]))
        fused.append(gates[:16] * channel + gates[16:] * spatial)

    score = objective.score_pairs(embeddings, "fs", last_map=last_map)
    assert score.item() == pytest.approx(torch.cosine_similarity(*fused, dim=0).item(), abs=1e-6)


def test_kfc_gradient_step_raises_group_loss():
    objective = build_objective("kfc")
    embeddings = torch.randn(6, 16, requires_grad=True)
    arguments = (torch.arange(6), torch.randn(6, 24, 2, 2))
    loss = objective(embeddings, *arguments)["group"]
    loss.backward()
    assert objective(embeddings - 0.01 * embeddings.grad, *arguments)["group"] > loss


def test_kfc_batch_without_labels_has_no_group_loss():
    objective = build_objective("kfc", groups=[-1] * 6 + [1])
    losses = objective(torch.randn(6, 16), torch.arange(6), torch.randn(6, 24, 2, 2))
    assert losses["group"] == 0


def test_kfc_stores_neither_labels_nor_classifier(finetune, synthetic_dataset, snapshot_run):
    families = sorted(path.name for path in synthetic_dataset.train.glob("F*"))
    rows = [f"{name},private-label-{index % 7}" for index, name in enumerate(families)]
    Path("groups.csv").write_text("\n".join(["path,group", *rows]))
    with snapshot_run(3, Path("interrupted")):
        overrides = SHORT_RUN | {"tail.blocks": 1, "epochs": 1}
        finetune("model", overrides, recipe="kfc", attributes="groups.csv")
    for path in ("interrupted/checkpoint.safetensors", "model/objective.safetensors"):
        arrays = load_file(path)
        assert any("bias_projection" in name for name in arrays)
        assert not any("group" in name for name in arrays)
        assert (7,) not in {array.shape for array in arrays.values()}  # the classifier's bias
    for path in Path("model").glob("*.*"):
        assert b"private-label" not in path.read_bytes()
