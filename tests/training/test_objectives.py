"""Each objective's loss, against its formula."""

import numpy as np
import pytest
import torch
from helpers import l2_normalize

from kinbase.matching.scorers.fusion import CASCADE_RELATIONS
from kinbase.training.components import load_component
from kinbase.training.data.training_set import TrainingSet
from kinbase.training.objectives.contrastive import ContrastiveObjective
from kinbase.training.objectives.family_head import FamilyHeadObjective
from kinbase.training.objectives.sphere import SphereFaceObjective
from kinbase.training.objectives.unified import UnifiedObjective
from kinbase.training.recipe_loading import load_recipe
from kinbase.training.samplers import PairBatch

FATHER_DAUGHTER = CASCADE_RELATIONS.index("fd")


def build_unrelated_people(count):
    return TrainingSet([""] * count, families=np.arange(count), members=np.arange(count))


def build_unified_objective(embedding_size, **options):
    training_set = build_unrelated_people(8)
    return UnifiedObjective(training_set, embedding_size, UnifiedObjective.Options(**options))


def normalize_tensor(embeddings):
    return torch.tensor(l2_normalize(embeddings.numpy()))


@pytest.mark.parametrize(
    ("recipe_name", "wrong_class_logit"), [("paper", 32 * 0.6), ("paper-classification", 3)]
)
def test_family_head_loss_is_cross_entropy(recipe_name, wrong_class_logit):
    options = load_component(load_recipe(recipe_name), "objective").options
    objective = FamilyHeadObjective(build_unrelated_people(2), 2, options)
    objective.weight.data = torch.tensor([[1.0, 0], [0, 0]])
    loss = objective(torch.tensor([[3.0, 4]]), torch.tensor([1]))
    assert loss.item() == pytest.approx(np.log1p(np.exp(wrong_class_logit)), rel=1e-5)


def test_contrastive_loss_is_infonce_on_pairs():
    training_set = TrainingSet([""] * 10, families=np.arange(5).repeat(2), members=np.arange(10))
    objective = ContrastiveObjective(training_set, 6, ContrastiveObjective.Options(temperature=0.5))
    embeddings = torch.randn(10, 6, generator=torch.Generator().manual_seed(0))
    loss = objective(embeddings, torch.arange(10))

    normalized = l2_normalize(embeddings.numpy())
    exponentials = np.exp(normalized @ normalized.T / 0.5)
    expected_losses = [  # the relative of image `index` is image `index ^ 1`
        -np.log(row[index ^ 1] / (row.sum() - row[index])) for index, row in enumerate(exponentials)
    ]
    assert loss.item() == pytest.approx(np.mean(expected_losses), rel=1e-5)


@pytest.mark.parametrize(("degrees", "k"), [(20, 0), (60, 1), (100, 2), (170, 3)])
def test_sphereface_loss_anneals_towards_angular_margin(degrees, k):
    options = SphereFaceObjective.Options(lambda_start=11)
    objective = SphereFaceObjective(build_unrelated_people(2), 2, options)
    objective.centres.data = torch.tensor([[7.0, 0], [0, 0.1]])
    angle = np.radians(degrees)
    embedding = 3 * torch.tensor([[np.cos(angle), np.sin(angle)]], dtype=torch.float32)
    losses = [objective(embedding, torch.tensor([0])).item() for _ in range(30)]

    psi = (-1) ** k * np.cos(4 * angle) - 2 * k
    for loss, cosine_weight in ((losses[0], 10), (losses[-1], 5)):
        target = (cosine_weight * np.cos(angle) + psi) / (1 + cosine_weight)
        assert loss == pytest.approx(np.log1p(np.exp(3 * (np.sin(angle) - target))), rel=1e-4)


@pytest.fixture
def pair_batch():
    """One kin pair and one non-kin pair, both typed father-daughter."""
    return PairBatch(np.arange(4), relations=np.full(2, FATHER_DAUGHTER), kin=np.array([1, 0]))


def test_unified_pair_loss_is_weighted_by_alpha_squared(pair_batch):
    torch.manual_seed(0)
    objective = build_unified_objective(16, width=16, identities=False, alpha=3)
    embeddings = torch.randn(4, 16)
    logits = objective.compute_logits(FATHER_DAUGHTER, *normalize_tensor(embeddings).chunk(2))
    positive_probability, negative_probability = logits.sigmoid()
    log_likelihood = positive_probability.log() + (1 - negative_probability).log()
    loss = objective.loss(embeddings, pair_batch)
    assert loss.item() == pytest.approx(-(3**2) * log_likelihood.item() / 2, rel=1e-5)


def test_unified_pair_trains_only_the_network_of_its_relation(pair_batch):
    objective = build_unified_objective(16, width=16, identities=False)
    objective.loss(torch.randn(4, 16), pair_batch).backward()
    has_gradient = [network.weights[0].grad is not None for network in objective.functions]
    assert has_gradient == [relation == "fd" for relation in CASCADE_RELATIONS]


@pytest.mark.parametrize(
    ("weighting", "expected_relations"),
    [("asymmetric", {"fd", "ms", "sibs"}), ("symmetric", set())],
)
def test_only_asymmetric_relations_weight_their_sides_separately(weighting, expected_relations):
    objective = build_unified_objective(4, width=8, weighting=weighting)
    torch.nn.init.normal_(objective.weights)
    side_weights = dict(zip(CASCADE_RELATIONS, objective.scorer().weights, strict=True))
    relations = {name for name, (left, right) in side_weights.items() if (left != right).any()}
    assert relations == expected_relations


def test_initial_cascade_approximates_the_cosine():
    torch.manual_seed(0)
    left, noise = torch.randn(2, 200, 128)
    right = normalize_tensor(left * torch.rand(200, 1) + noise)
    left = normalize_tensor(left)
    logits = build_unified_objective(128, width=128).compute_logits(0, left, right).detach()
    expected_logits = 12 * ((left * right).sum(1) - 0.1)
    assert (logits - expected_logits).std() < 0.2
