"""The PyTorch optimizers. Each has a settable `learning_rate`, and state for a checkpoint.

On a GPU `learning_rate` may be a tensor there, and a step can be captured in a CUDA graph.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kinbase.training.optim.relative_updates import rescale_gradient
from kinbase.training.recipe import OptimizerConfig

_CPU_CHUNK_ELEMENTS_PER_THREAD = 1 << 16


class MXNetSGD(torch.optim.Optimizer):
    """SGD as MXNet defines it: clipping is element-wise, and the velocity includes the rate.

    Args:
        parameters: The weights to train.
        config: The recipe's `optimizer`.
        relative_scales: A (weight, scales) pair for each weight that takes relative updates.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        config: OptimizerConfig,
        relative_scales: Iterable[tuple[Tensor, Tensor]] = (),
    ) -> None:
        self._weights = list(parameters)
        super().__init__(self._weights, {})
        self.learning_rate: float | Tensor = config.learning_rate
        self._config = config
        self._relative_scales = list(relative_scales)
        self._velocities = [torch.zeros_like(weight) for weight in self._weights]

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for weight, scales in self._relative_scales:
            if weight.grad is not None:
                # Momentum accumulates this to a relative update equal to the learning rate.
                rescale_gradient(weight.grad, scales, 1 - self._config.momentum)
        gradients = [
            torch.zeros_like(weight) if weight.grad is None else weight.grad
            for weight in self._weights
        ]
        for chunk in _split_for_cpu_cache(self._weights, gradients, self._velocities):
            self._update_weights(*chunk)

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return the live state tensors, by their names in a checkpoint."""
        return {f"velocity/{index}": velocity for index, velocity in enumerate(self._velocities)}

    def _update_weights(
        self, weights: list[Tensor], gradients: list[Tensor], velocities: list[Tensor]
    ) -> None:
        if clip := self._config.clip:
            torch._foreach_clamp_min_(gradients, -clip)
            torch._foreach_clamp_max_(gradients, clip)
        torch._foreach_add_(gradients, weights, alpha=self._config.weight_decay)
        torch._foreach_mul_(velocities, self._config.momentum)
        if isinstance(self.learning_rate, Tensor):
            torch._foreach_mul_(gradients, self.learning_rate)
            torch._foreach_sub_(velocities, gradients)
        else:
            torch._foreach_add_(velocities, gradients, alpha=-self.learning_rate)
        torch._foreach_add_(weights, velocities)


class AdamW(torch.optim.AdamW):
    """PyTorch's AdamW, with element-wise clipping, and `config.momentum` as its first beta."""

    def __init__(self, parameters: Iterable[Tensor], config: OptimizerConfig) -> None:
        self._weights = list(parameters)
        is_on_gpu = self._weights[0].is_cuda
        super().__init__(
            self._weights,
            lr=config.learning_rate,
            betas=(config.momentum, 0.999),
            weight_decay=config.weight_decay,
            capturable=is_on_gpu,
            fused=is_on_gpu or None,
        )
        self.learning_rate: float | Tensor = config.learning_rate
        self._clip = config.clip
        # PyTorch would create the state at the first step, too late to copy a checkpoint into it.
        for weight in self._weights:
            self.state[weight] = {
                "step": torch.zeros(1, device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if self._clip:
            torch.nn.utils.clip_grad_value_(self._weights, self._clip)
        self.param_groups[0]["lr"] = self.learning_rate
        super().step()

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return the live state tensors, by their names in a checkpoint."""
        return {
            f"{name}/{index}": tensor
            for index, weight in enumerate(self._weights)
            for name, tensor in self.state[weight].items()
        }


def _split_for_cpu_cache(*tensor_lists: list[Tensor]) -> Iterator[Sequence[list[Tensor]]]:
    """Split parallel lists of tensors into chunks that stay in the CPU cache for a whole update.

    On a GPU the lists are yielded whole, so that each operation is one fused call.
    """
    if not tensor_lists[0][0].is_cpu:
        yield tensor_lists
        return
    for tensors in zip(*tensor_lists, strict=True):
        chunk_elements = _CPU_CHUNK_ELEMENTS_PER_THREAD * torch.get_num_threads()
        chunk_count = 1 + tensors[0].numel() // chunk_elements
        split_tensors = [torch.atleast_1d(tensor).chunk(chunk_count) for tensor in tensors]
        for chunks in zip(*split_tensors, strict=True):
            yield [[chunk] for chunk in chunks]
