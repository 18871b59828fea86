"""Dahan and Keller's fusion of two embeddings, by one function applied to each coordinate.

Each network maps points of shape (N, 2), a coordinate of both embeddings, to N logits.
"""

import torch
from torch import Tensor, nn

from kinbase.matching.scorers.fusion import COORDINATE_BOUND

_HIDDEN_LAYER_COUNT = 8
_TABLE_SIZE = 257  # grid points on each axis
# A cascade's initial logit is slope × (cosine − offset), which has the backbone's accuracy.
_INITIAL_SLOPE = 12.0
_INITIAL_COSINE_OFFSET = 0.1
# Weights are stored multiplied by this, which divides their effective learning rate by its square.
# At the full rate, each batch shifts a cascade's mean output by more than kinship does.
_WEIGHT_SCALE = 4.0


class CascadeNetwork(nn.Module):
    """Eight 1×1 convolutions with ReLU, and a ninth on the outputs of the first and the eighth."""

    def __init__(self, width: int) -> None:
        super().__init__()
        shapes = [(width, 2), *[(width, width)] * (_HIDDEN_LAYER_COUNT - 1), (1, 2 * width)]
        self.weights = nn.ParameterList(_WEIGHT_SCALE * torch.randn(shape) for shape in shapes)
        self.biases = nn.ParameterList(torch.zeros(output_size) for output_size, _ in shapes)
        nn.init.normal_(self.biases[0], std=_WEIGHT_SCALE)
        self._initialize_output_layer()

    def forward(self, points: Tensor) -> Tensor:
        return self._apply_layer(_HIDDEN_LAYER_COUNT, self._compute_features(points))[:, 0]

    def _apply_layer(self, index: int, inputs: Tensor) -> Tensor:
        gain = (2 / inputs.shape[1]) ** 0.5 / _WEIGHT_SCALE  # He scaling
        bias = self.biases[index] / _WEIGHT_SCALE
        return torch.addmm(bias, inputs, self.weights[index].T, alpha=gain)

    def _compute_features(self, points: Tensor) -> Tensor:
        first_output = self._apply_layer(0, points).relu_()
        output = first_output
        for index in range(1, _HIDDEN_LAYER_COUNT):
            output = self._apply_layer(index, output).relu_()
        return torch.cat([first_output, output], 1)

    @torch.no_grad()
    def _initialize_output_layer(self) -> None:
        """Fit it by ridge regression to the product of both inputs, whose mean is the cosine."""
        points = (1.3 * torch.randn(8192, 2)).clamp(-COORDINATE_BOUND, COORDINATE_BOUND)
        targets = _INITIAL_SLOPE * (points.prod(1).double() - _INITIAL_COSINE_OFFSET)
        features = self._compute_features(points).double()
        features *= (2 / features.shape[1]) ** 0.5
        feature_means = features.mean(0)
        centered = features - feature_means
        gram = centered.T @ centered / len(points) + 1e-4 * torch.eye(len(feature_means))
        weight = torch.linalg.solve(gram, centered.T @ targets / len(points))
        bias = targets.mean() - feature_means @ weight
        self.weights[_HIDDEN_LAYER_COUNT].copy_(_WEIGHT_SCALE * weight[None])
        self.biases[_HIDDEN_LAYER_COUNT].fill_(_WEIGHT_SCALE * bias)


class ConcatenationNetwork(nn.Module):
    """With the per-side weights before it, one linear layer on the concatenated embeddings."""

    def __init__(self) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, points: Tensor) -> Tensor:
        return _INITIAL_SLOPE * points.sum(1) + self.bias


@torch.no_grad()
def build_lookup_table(network: nn.Module) -> Tensor:
    """Evaluate `network` on the square grid that the fusion scorer interpolates in."""
    axis = torch.linspace(-COORDINATE_BOUND, COORDINATE_BOUND, _TABLE_SIZE)
    axis = axis.to(next(network.parameters()))
    logits = [network(points) for points in torch.cartesian_prod(axis, axis).split(2048)]
    return torch.cat(logits).view(_TABLE_SIZE, _TABLE_SIZE)
