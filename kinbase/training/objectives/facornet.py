"""The objective `facornet`: Su et al.'s Face Componential Relation Network (2023)."""

from typing import override

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from kinbase.training.data.training_set import TrainingSet
from kinbase.training.objectives import Objective
from kinbase.training.objectives.teamcnu import compute_pair_info_nce
from kinbase.training.recipe import Section


class FaCoRNetObjective(Objective):
    """Fuses each face's embedding and last feature map, by attention that both faces determine.

    The loss is InfoNCE on the fused vectors, and the score is their cosine. Within this class a
    map has shape (2 sides, pairs, positions, channels), so a 1×1 convolution is a linear layer.
    """

    name = "facornet"
    needs_pairs = True
    needs_feature_maps = {"last_map": -1}  # noqa: RUF012
    capturable = True

    class Options(Section):
        """A pair's temperature is the sum of its squared attention, over `temperature_divisor`."""

        temperature_divisor: float = Field(default=500, gt=0)

    def __init__(self, data: TrainingSet, embedding_size: int, options: Options) -> None:
        super().__init__()
        size = embedding_size
        self.temperature_divisor = options.temperature_divisor
        self.adapter = build_channel_adapter(data.feature_map_shapes["last_map"][0], size)
        self.query = nn.Linear(2 * size, max(1, size // 16))
        self.key = nn.Linear(2 * size, max(1, size // 16))
        self.values = nn.ModuleList(nn.Linear(size, size) for _ in range(2))
        self.channel_projection = nn.Linear(2 * size, size)
        self.gate = nn.Sequential(
            nn.Linear(2 * size, size // 4), nn.ReLU(), nn.Linear(size // 4, 2 * size), nn.Sigmoid()
        )

    def forward(self, embeddings: Tensor, rows: Tensor, last_map: Tensor) -> Tensor:
        """Return the loss. The temperatures come from the maps before their normalisation."""
        maps = self._arrange_maps(last_map)
        temperatures = self._attend(maps).square().sum((1, 2)) / self.temperature_divisor
        fused = self._fuse(embeddings, maps)
        return compute_pair_info_nce(fused.flatten(0, 1), temperatures.repeat(2))

    @override
    def score_pairs(self, embeddings: Tensor, relation: str, **feature_maps: Tensor) -> Tensor:
        left, right = self._fuse(embeddings, self._arrange_maps(feature_maps["last_map"]))
        return F.cosine_similarity(left, right)

    def _arrange_maps(self, last_map: Tensor) -> Tensor:
        maps: Tensor = self.adapter(last_map.flatten(2).mT)
        return maps.unflatten(0, (2, -1))

    def _attend(self, maps: Tensor) -> Tensor:
        """Return each pair's spatial attention, with shape (pairs, positions, positions)."""
        stacked_maps = torch.cat(maps.unbind(), -1)
        return F.softmax(self.query(stacked_maps) @ self.key(stacked_maps).mT, -1)

    def _fuse(self, embeddings: Tensor, maps: Tensor) -> Tensor:
        """Return the fused vectors, with shape (2 sides, pairs, embedding size)."""
        maps = F.normalize(maps, dim=-1)
        # The value layers are affine, so they can follow the average over positions.
        attended = (self._attend(maps).mean(1, keepdim=True) @ maps).squeeze(2)
        values = [layer(side) for layer, side in zip(self.values, attended, strict=True)]
        spatial_vectors = torch.stack(values) + maps.mean(2)

        sides = F.normalize(embeddings).unflatten(0, (2, -1))
        projected = self.channel_projection(torch.cat(sides.unbind(), -1))
        channel_attention = F.softmax(-projected[:, :, None] * projected[:, None], -1)
        channel_vectors = sides + torch.einsum("pij,spj->spi", channel_attention, sides)

        joined = torch.cat([channel_vectors, spatial_vectors], -1)
        fused: Tensor = (joined * self.gate(joined)).unflatten(-1, (2, -1)).sum(-2)
        return fused


def build_channel_adapter(channel_count: int, embedding_size: int) -> nn.Module:
    """Return a linear map of the last axis to `embedding_size`, unless it has that size."""
    if channel_count == embedding_size:
        return nn.Identity()
    return nn.Linear(channel_count, embedding_size)
