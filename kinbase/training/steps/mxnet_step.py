"""The training step of the paper's recipes in MXNet."""

from dataclasses import replace
from typing import Any, override

import numpy as np
import torch

from kinbase.backends.compute import ComputeConfig
from kinbase.backends.mxnet_runner import GluonNetwork
from kinbase.backends.torch_device import DeviceContext
from kinbase.distributed import get_rank_and_world_size
from kinbase.errors import ArgumentError, format_option
from kinbase.graph import Graph
from kinbase.models.loading import Backbone
from kinbase.training.objectives import Objective
from kinbase.training.objectives.family_head import SQUARED_NORM_EPSILON, FamilyHeadObjective
from kinbase.training.recipe import OptimizerConfig
from kinbase.training.samplers import Batch
from kinbase.training.steps import TrainingStep


class MXNetStep(TrainingStep):
    """Trains the `family-head` objective by SGD, in one process.

    The PyTorch objective supplies only the labels, the options and the head's initial weights.
    """

    device_context = DeviceContext(torch.device("cpu"), torch.float32)  # used for augmentation

    def __init__(
        self,
        backbone: Backbone,
        objective: Objective,
        optimizer_config: OptimizerConfig,
        compute: ComputeConfig,
    ) -> None:
        option = format_option("engine", "mxnet")
        if type(objective) is not FamilyHeadObjective:
            raise ArgumentError(f"{option} trains only the family-head objective.")
        if optimizer_config.name != "sgd":
            raise ArgumentError(f"{option} trains only by SGD: set `optimizer.name` to sgd.")
        _, world_size = get_rank_and_world_size()
        if world_size > 1:
            raise ArgumentError(f"{option} trains in one process: start it without torchrun.")

        self._backbone = backbone
        self._objective = objective
        self._optimizer_config = optimizer_config
        self._network = GluonNetwork(backbone.graph, compute)
        self._head_weight = self._network.to_device(objective.weight.numpy(force=True))
        self._head_bias = self._network.to_device(objective.bias.numpy(force=True))
        self._head_weight.attach_grad()
        self._head_bias.attach_grad()
        trainable_names = backbone.graph.get_trainable_weight_names()
        network_weights = [self._network.parameters[name].data() for name in trainable_names]
        self._weights = [*network_weights, self._head_weight, self._head_bias]
        self._velocities = [weight.zeros_like() for weight in self._weights]

    @override
    def train_batch(
        self,
        inputs: torch.Tensor,
        batch: Batch,
        learning_rate: float,
        seed: int,
        device_rows: torch.Tensor | None = None,
    ) -> float:
        mx = self._network.mx
        mx.random.seed(seed)
        pixels = self._backbone.preprocessing.normalize_pixels(inputs.numpy())
        images = self._network.to_device(pixels)
        labels = self._network.to_device(self._objective.family_labels.numpy()[batch.rows])
        with mx.autograd.record():
            loss = self._compute_loss(images, labels)
        loss.backward()
        self._update_weights(learning_rate)
        # The backward pass updates BatchNorm's statistics, and reading them does not wait for it.
        mx.nd.waitall()
        return float(loss.asscalar())

    @override
    def compile_network(self) -> None:
        raise ArgumentError(
            f"{format_option('compile', True)} requires PyTorch: omit it, or omit "
            f"{format_option('engine', 'mxnet')}."
        )

    @override
    def export_graph(self) -> Graph:
        graph = self._backbone.graph
        current_weights = {
            name: parameter.data().asnumpy().reshape(graph.weights[name].shape)
            for name, parameter in self._network.parameters.items()
        }
        return replace(graph, weights={**graph.weights, **current_weights})

    @override
    def export_objective_weights(self) -> dict[str, np.ndarray]:
        return {"weight": self._head_weight.asnumpy(), "bias": self._head_bias.asnumpy()}

    @override
    def export_state(self) -> dict[str, np.ndarray]:
        return {name: array.asnumpy() for name, array in self._get_state_arrays().items()}

    @override
    def load_state(self, state: dict[str, np.ndarray]) -> None:
        for name, array in self._get_state_arrays().items():
            array[:] = state[name]

    def _compute_loss(self, images: Any, labels: Any) -> Any:
        mx = self._network.mx
        options = self._objective.options
        embeddings = self._network.block(images).flatten()
        if options.normalize:
            norms = (embeddings.square().sum(axis=1, keepdims=True) + SQUARED_NORM_EPSILON).sqrt()
            embeddings = embeddings / norms * options.scale
        logits = mx.nd.FullyConnected(
            embeddings, self._head_weight, self._head_bias, num_hidden=len(self._head_bias)
        )
        return mx.gluon.loss.SoftmaxCrossEntropyLoss()(logits, labels).mean()

    def _update_weights(self, learning_rate: float) -> None:
        config = self._optimizer_config
        for weight, velocity in zip(self._weights, self._velocities, strict=True):
            self._network.mx.nd.sgd_mom_update(
                weight,
                weight.grad,
                velocity,
                lr=learning_rate,
                momentum=config.momentum,
                wd=config.weight_decay,
                clip_gradient=config.clip or -1,  # a negative value disables clipping
                out=weight,
            )

    def _get_state_arrays(self) -> dict[str, Any]:
        parameters = self._network.parameters
        return {
            **{f"network/{name}": parameter.data() for name, parameter in parameters.items()},
            "objective/weight": self._head_weight,
            "objective/bias": self._head_bias,
            **{f"velocity/{index}": velocity for index, velocity in enumerate(self._velocities)},
        }
