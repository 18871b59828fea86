"""The objective `family-head`: Shadrikov's classification of the training families."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from kinbase.training.data.training_set import TrainingSet
from kinbase.training.objectives import Objective
from kinbase.training.recipe import Section

SQUARED_NORM_EPSILON = 1e-6


class FamilyHeadObjective(Objective):
    """Softmax cross-entropy after a linear layer with one output for each family."""

    name = "family-head"
    capturable = True
    family_labels: Tensor

    class Options(Section):
        """With `normalize`, each embedding is scaled to the norm `scale` before the layer."""

        normalize: bool = True
        scale: float = Field(default=32.0, gt=0)

    def __init__(self, data: TrainingSet, embedding_size: int, options: Options) -> None:
        super().__init__()
        self.options = options
        self.register_labels("family_labels", data.families)
        family_count = int(data.families.max()) + 1
        self.weight = nn.Parameter(0.01 * torch.randn(family_count, embedding_size))
        self.bias = nn.Parameter(torch.zeros(family_count))

    def forward(self, embeddings: Tensor, rows: Tensor) -> Tensor:
        """Return the mean loss of the training images at the indices `rows`."""
        if self.options.normalize:
            norms = (embeddings.square().sum(1, keepdim=True) + SQUARED_NORM_EPSILON).sqrt()
            embeddings = embeddings / norms * self.options.scale
        labels = self.family_labels[rows]
        return F.cross_entropy(F.linear(embeddings, self.weight, self.bias), labels)
