"""The objective `kfc`: Peng, Chang and Lai's fair contrastive loss and adversary (2023)."""

import math

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from kinbase.training.data.training_set import TrainingSet
from kinbase.training.objectives import Objective
from kinbase.training.objectives.facornet import build_channel_adapter
from kinbase.training.objectives.teamcnu import build_head, compute_pair_info_nce
from kinbase.training.recipe import Section

_PROJECTION_SIZE = 512


class KfcObjective(Objective):
    """InfoNCE with a margin for each face's bias, and an adversary that predicts its group.

    The cosine of the network's embeddings scores, so every layer here serves only the loss.
    """

    name = "kfc"
    needs_pairs = True
    needs_feature_maps = {"last_map": -1}  # noqa: RUF012
    needs_attributes = {"group": "category"}  # noqa: RUF012
    unsaved_modules = ("group_classifier",)
    capturable = True
    group_labels: Tensor

    class Options(Section):
        """`reversal_weight` multiplies the adversary's reversed gradient."""

        temperature: float = Field(default=0.08, gt=0)
        reversal_weight: float = Field(default=1, ge=0)

    def __init__(self, data: TrainingSet, embedding_size: int, options: Options) -> None:
        super().__init__()
        size = embedding_size
        channel_count, *spatial_shape = data.feature_map_shapes["last_map"]
        joined_size = size * (1 + math.prod(spatial_shape))
        self.options = options
        self.register_labels("group_labels", data.attributes["group"])
        self.adapter = build_channel_adapter(channel_count, size)
        self.pooled_projection = nn.Sequential(nn.Linear(size, size), nn.ReLU())
        self.block_attention = _BlockAttention(size)
        self.projection = nn.Sequential(
            nn.Linear(joined_size, 2 * _PROJECTION_SIZE),
            nn.ReLU(),
            nn.Linear(2 * _PROJECTION_SIZE, _PROJECTION_SIZE),
            nn.ReLU(),
        )
        self.bias_projection = nn.Linear(joined_size, _PROJECTION_SIZE)
        group_count = int(data.attributes["group"].max()) + 1
        self.group_classifier = build_head(size, max(1, size // 8), group_count)

    def forward(self, embeddings: Tensor, rows: Tensor, last_map: Tensor) -> dict[str, Tensor]:
        """Return both losses. Each side of the pairs has its own BatchNorm statistics."""
        maps = self.adapter(last_map.movedim(1, -1)).movedim(-1, 1)
        attended = torch.cat([self.block_attention(side) for side in self._mix_channels(maps)])
        joined = torch.cat([embeddings, attended.flatten(1)], 1)
        margins = self._compute_biases(joined).mean(1)
        temperature = self.options.temperature
        return {
            "kinship": compute_pair_info_nce(self.projection(joined), temperature, margins),
            "group": self._compute_group_loss(embeddings, self.group_labels[rows]),
        }

    def _mix_channels(self, maps: Tensor) -> list[Tensor]:
        """Return the left and the right maps, after residual attention between their channels."""
        left, right = self.pooled_projection(maps.mean((2, 3))).chunk(2)
        logits = left[:, :, None] * right[:, None] / left.shape[1] ** 0.5
        return [
            side + (side_logits.softmax(2) @ side.flatten(2)).view_as(side)
            for side, side_logits in zip(maps.chunk(2), (logits, logits.mT), strict=True)
        ]

    def _compute_biases(self, joined: Tensor) -> Tensor:
        """Return how much nearer face i is than face j to their midpoint, with shape (N, N)."""
        projected = self.bias_projection(joined)
        midpoints = (projected[:, None] + projected) / 2  # the projection is affine
        squared_cosines = F.cosine_similarity(projected[:, None], midpoints, dim=2).square()
        return squared_cosines - squared_cosines.T

    def _compute_group_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the sum of both sides' mean cross-entropies, over the faces that have a label."""
        constants = embeddings.detach()
        reversed_embeddings = constants - self.options.reversal_weight * (embeddings - constants)
        logits = torch.cat([self.group_classifier(side) for side in reversed_embeddings.chunk(2)])
        losses = F.cross_entropy(logits, labels, ignore_index=-1, reduction="none")
        return 2 * losses.sum() / (labels >= 0).sum().clamp(min=1)


class _BlockAttention(nn.Module):
    """Woo et al.'s convolutional block attention module (CBAM): a channel and a spatial gate."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        hidden_size = max(1, channel_count // 16)
        self.channel_gate = nn.Sequential(
            nn.Linear(channel_count, hidden_size), nn.ReLU(), nn.Linear(hidden_size, channel_count)
        )
        self.spatial_gate = nn.Sequential(
            nn.Conv2d(2, 1, 7, padding=3, bias=False), nn.BatchNorm2d(1, momentum=0.01)
        )

    def forward(self, maps: Tensor) -> Tensor:
        logits = self.channel_gate(maps.mean((2, 3))) + self.channel_gate(maps.amax((2, 3)))
        maps = maps * logits.sigmoid()[:, :, None, None]
        return maps * F.sigmoid(self.spatial_gate(torch.stack([maps.amax(1), maps.mean(1)], 1)))
