"""The objective `sphere`: SphereFace's A-Softmax loss over the training identities."""

import math

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from kinbase.training.data.training_set import TrainingSet
from kinbase.training.objectives import Objective
from kinbase.training.recipe import Section


class SphereFaceObjective(Objective):
    """A-Softmax, whose target logit is annealed from cos θ towards the margin function ψ(θ).

    Attributes:
        centres: The class weight of each member, initialised to `initial_center_norm`.
        steps: The number of batches so far, which drives the annealing.
    """

    name = "sphere"
    needs_families = False
    capturable = True

    class Options(Section):
        """The angular margin m, and the annealing of λ, the weight of cos θ against ψ(θ)."""

        margin: int = Field(default=4, ge=1, le=8)
        lambda_start: float = Field(default=1500, ge=0)
        lambda_end: float = Field(default=5, ge=0)
        lambda_decay: float = Field(default=0.1, ge=0)

    member_labels: Tensor
    steps: Tensor

    def __init__(
        self,
        data: TrainingSet,
        embedding_size: int,
        options: Options,
        initial_center_norm: float = 1,
    ) -> None:
        super().__init__()
        self.options = options
        self.register_labels("member_labels", data.members)
        member_count = int(data.members.max()) + 1
        directions = F.normalize(torch.randn(member_count, embedding_size))
        self.centres = nn.Parameter(initial_center_norm * directions)
        self.register_buffer("steps", torch.zeros(1))

    def forward(self, embeddings: Tensor, rows: Tensor) -> Tensor:
        """Return the mean loss of the training images at the indices `rows`."""
        options = self.options
        labels = self.member_labels[rows][:, None]
        self.steps += 1
        cosine_weight = options.lambda_start / (1 + options.lambda_decay * self.steps)
        cosine_weight = cosine_weight.clamp(min=options.lambda_end)

        cosines = F.normalize(embeddings) @ F.normalize(self.centres).T
        target_cosines = cosines.gather(1, labels).clamp(-1, 1)
        psi = _compute_psi(target_cosines, options.margin)
        annealed_targets = (cosine_weight * target_cosines + psi) / (1 + cosine_weight)
        cosines = cosines.scatter(1, labels, annealed_targets)
        return F.cross_entropy(cosines * embeddings.norm(dim=1, keepdim=True), labels[:, 0])


def _compute_psi(cosines: Tensor, margin: int) -> Tensor:
    """Return ψ(θ) = (-1)^k cos(mθ) - 2k, where k = floor(mθ / π) and m is `margin`."""
    # cos(mθ) comes from the Chebyshev recurrence, because the gradient of acos is infinite at ±1.
    previous_term = torch.ones_like(cosines)
    term = cosines
    for _ in range(margin - 1):
        next_term = 2 * cosines * term - previous_term
        previous_term = term
        term = next_term
    k = (margin * cosines.detach().acos() / math.pi).floor()
    return (1 - 2 * (k % 2)) * term - 2 * k
