"""The objective `teamcnu`: Zhang, Xu, Zhou and Guo's supervised contrastive learning (2021)."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from kinbase.training.data.training_set import TrainingSet
from kinbase.training.objectives import Objective
from kinbase.training.recipe import Section


class TeamCnuObjective(Objective):
    """InfoNCE after a projection head. The head serves only the loss, and the cosine scores."""

    name = "teamcnu"
    needs_pairs = True
    capturable = True

    class Options(Section):
        temperature: float = Field(default=0.08, gt=0)

    def __init__(self, data: TrainingSet, embedding_size: int, options: Options) -> None:
        super().__init__()
        self.temperature = options.temperature
        self.projection = build_head(embedding_size, 256, 128)

    def forward(self, embeddings: Tensor, rows: Tensor) -> Tensor:
        """Return the loss. Each side of the pairs has its own BatchNorm statistics."""
        projected = torch.cat([self.projection(side) for side in embeddings.chunk(2)])
        return compute_pair_info_nce(projected, self.temperature)


def build_head(input_size: int, hidden_size: int, output_size: int) -> nn.Module:
    """Return two linear layers with zero biases, and BatchNorm and ReLU between them."""
    hidden_layer = nn.Linear(input_size, hidden_size)
    output_layer = nn.Linear(hidden_size, output_size)
    nn.init.zeros_(hidden_layer.bias)
    nn.init.zeros_(output_layer.bias)
    return nn.Sequential(hidden_layer, nn.BatchNorm1d(hidden_size), nn.ReLU(), output_layer)


def compute_pair_info_nce(
    vectors: Tensor, temperature: Tensor | float, margins: Tensor | None = None
) -> Tensor:
    """Return the mean loss of each vector finding its partner among all the other vectors.

    Args:
        vectors: The left sides of B pairs and then their right sides, with shape (2B, D).
        temperature: One value, or the temperature of each of the 2B vectors as a candidate.
        margins: What is subtracted from each vector's cosine with its partner, with shape (2B,).
    """
    normalized = F.normalize(vectors)
    cosines = normalized @ normalized.T
    indices = torch.arange(len(vectors), device=vectors.device)
    partners = indices.roll(len(vectors) // 2)
    if margins is not None:
        cosines = cosines - margins[:, None] * (partners[:, None] == indices)
    logits = (cosines / temperature).masked_fill(indices[:, None] == indices, -torch.inf)
    return F.cross_entropy(logits, partners)
