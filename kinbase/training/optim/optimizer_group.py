"""The recipe's optimizer, and the one that an objective may create for some of the weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kinbase.training.objectives import Objective
from kinbase.training.optim.optimizers import AdamW, MXNetSGD
from kinbase.training.recipe import OptimizerConfig

_CUSTOM_KEY_PREFIX = "objective_optimizer/"


class OptimizerGroup:
    """Schedules and checkpoints both optimizers. The state of `unsaved_modules` is left out.

    Args:
        network_weights: The network's trained weights.
        objective: The objective, on the same device.
        config: The recipe's `optimizer`.
        relative_scales: A (weight, scales) pair for each weight that takes relative updates.
    """

    def __init__(
        self,
        network_weights: Sequence[Tensor],
        objective: Objective,
        config: OptimizerConfig,
        relative_scales: list[tuple[Tensor, Tensor]],
    ) -> None:
        self._base_rate = config.learning_rate
        self._unsaved_weights = {
            weight
            for name in objective.unsaved_modules
            for weight in objective.get_submodule(name).parameters()
        }
        self._custom = objective.create_optimizer(list(network_weights))
        self._custom_weights = [
            weight for group in self._get_custom_groups() for weight in group["params"]
        ]
        self._custom_rates = [float(group["lr"]) for group in self._get_custom_groups()]

        excluded_weights = set(self._custom_weights)
        all_weights = [*network_weights, *objective.parameters()]
        self._weights = [weight for weight in all_weights if weight not in excluded_weights]
        self._default: AdamW | MXNetSGD | None = None
        if self._weights:
            scales = [pair for pair in relative_scales if pair[0] not in excluded_weights]
            self._default = (
                AdamW(self._weights, config)
                if config.name == "adamw"
                else MXNetSGD(self._weights, config, scales)
            )
            if not self._weights[0].is_cpu:
                self._default.learning_rate = torch.zeros((), device=self._weights[0].device)

    def __iter__(self) -> Iterator[torch.optim.Optimizer]:
        return filter(None, [self._default, self._custom])

    @property
    def is_capturable(self) -> bool:
        """Whether a step reads its learning rates from the device, as a CUDA graph must."""
        return self._custom is None

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the recipe's rate, and scale the objective's rates in proportion."""
        if self._default and isinstance(self._default.learning_rate, Tensor):
            self._default.learning_rate.fill_(learning_rate)
        elif self._default:
            self._default.learning_rate = learning_rate
        for group, initial_rate in zip(self._get_custom_groups(), self._custom_rates, strict=True):
            group["lr"] = initial_rate * learning_rate / self._base_rate

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return the live state of the recipe's optimizer, by its names in a checkpoint."""
        tensors = self._default.get_state_tensors() if self._default else {}
        return {
            key: tensor
            for key, tensor in tensors.items()
            if self._weights[int(key.rpartition("/")[2])] not in self._unsaved_weights
        }

    def export_custom_state(self) -> dict[str, np.ndarray]:
        """Return the state of the objective's optimizer, by its names in a checkpoint."""
        arrays = {}
        states = self._custom.state_dict()["state"] if self._custom else {}
        for index, state in states.items():
            if self._custom_weights[index] in self._unsaved_weights:
                continue
            for name, value in state.items():
                if torch.is_tensor(value):
                    arrays[f"{_CUSTOM_KEY_PREFIX}{index}/tensor/{name}"] = value.numpy(force=True)
                elif value is not None:
                    arrays[f"{_CUSTOM_KEY_PREFIX}{index}/number/{name}"] = np.asarray(value)
        return arrays

    def load_custom_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Restore the result of `export_custom_state`, and ignore the other `arrays`."""
        states: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        for key, array in arrays.items():
            if key.startswith(_CUSTOM_KEY_PREFIX):
                _, index, kind, name = key.split("/", 3)
                value = torch.tensor(array) if kind == "tensor" else array.tolist()
                states[int(index)][name] = value
        if self._custom:
            state_dict = self._custom.state_dict()
            self._custom.load_state_dict(state_dict | {"state": state_dict["state"] | states})

    def _get_custom_groups(self) -> list[dict[str, Any]]:
        return self._custom.param_groups if self._custom else []
