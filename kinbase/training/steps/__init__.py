"""A training step is the part of the training loop that an engine implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import SupportsFloat

import numpy as np
from torch import Tensor

from kinbase.backends.torch_device import DeviceContext
from kinbase.graph import Graph
from kinbase.training.samplers import Batch


class TrainingStep(ABC):
    """Owns the weights and the optimizer state of the trained layers and the objective.

    A subclass is constructed with `(backbone, objective, optimizer_config, compute)`. The
    backbone's outputs are the embedding, and then the objective's feature maps.

    Attributes:
        device_context: The device on which `train_batch` expects its input.
        named_losses: The terms of the latest batch's loss, if the objective names them.
    """

    device_context: DeviceContext
    named_losses: Mapping[str, SupportsFloat] = {}

    @abstractmethod
    def train_batch(
        self,
        inputs: Tensor,
        batch: Batch,
        learning_rate: float,
        seed: int,
        device_rows: Tensor | None = None,
    ) -> SupportsFloat:
        """Update the weights on one batch, and return its loss. Reading it waits for the device.

        Args:
            inputs: The input of the whole batch, before the backbone's pixel normalisation.
            batch: The images that `inputs` belongs to.
            learning_rate: The rate of this update.
            seed: The seed of the engine's random operators, such as dropout.
            device_rows: `batch.rows` on the device, or None to copy them there.
        """

    def embed_on_device(self, batches: Iterable[Tensor]) -> np.ndarray | None:
        """Embed batches like `inputs` with the current weights, in evaluation mode.

        Returns:
            None, without reading `batches`, if it is faster to export the graph and run that.
        """
        return None

    def has_finite_state(self) -> bool:
        """Return whether no weight and no optimizer state is NaN or infinite."""
        return all(np.isfinite(array).all() for array in self.export_state().values())

    @abstractmethod
    def compile_network(self) -> None:
        """Compile the trained layers, or raise an error that says why that is impossible."""

    @abstractmethod
    def export_graph(self) -> Graph:
        """Return the trained layers, with a copy of their current weights."""

    @abstractmethod
    def export_objective_weights(self) -> dict[str, np.ndarray]:
        """Return a copy of the objective's state dict, without its `unsaved_modules`."""

    @abstractmethod
    def export_state(self) -> dict[str, np.ndarray]:
        """Return all weights and the optimizer state, by their names in a checkpoint."""

    @abstractmethod
    def load_state(self, state: dict[str, np.ndarray]) -> None:
        """Restore the result of `export_state`."""
