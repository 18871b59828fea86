"""The training step in PyTorch."""

import functools
from collections.abc import Iterable, Mapping
from typing import override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from kinbase.backends.compute import ComputeConfig
from kinbase.backends.cuda_graphs import CapturedFunction
from kinbase.backends.torch_compilation import CompiledNetwork, find_missing_compiler
from kinbase.backends.torch_device import (
    DeviceContext,
    PixelNormalizer,
    create_device_context,
    start_download,
)
from kinbase.backends.torch_network import GraphModule
from kinbase.backends.torch_operators import OPERATORS
from kinbase.backends.torch_training_fusion import FusedNetwork, can_fuse_batch_norm
from kinbase.distributed import get_rank_and_world_size, get_rank_slice
from kinbase.errors import DependencyError, PluginError, RecipeError, format_option
from kinbase.graph import Graph
from kinbase.models.loading import Backbone
from kinbase.training.objectives import Objective, get_saved_tensors
from kinbase.training.optim.optimizer_group import OptimizerGroup
from kinbase.training.optim.relative_updates import compute_weight_scales
from kinbase.training.recipe import OptimizerConfig
from kinbase.training.samplers import Batch
from kinbase.training.steps import TrainingStep
from kinbase.training.steps.distributed import DISTRIBUTED_OPERATORS, gather_embeddings

_LOSS_SCALER_KEY = "loss_scaler"
_NO_TRAINABLE_WEIGHTS_MESSAGE = "The recipe leaves nothing to train: raise `tail.blocks`."


class _LossModule(nn.Module):
    """The network and the objective as one module, for DistributedDataParallel to wrap."""

    def __init__(
        self, network: nn.Module, objective: Objective, device_context: DeviceContext
    ) -> None:
        super().__init__()
        self.network = network
        self.objective = objective
        self._device_context = device_context

    def forward(self, local_inputs: Tensor, batch: Batch | Tensor) -> dict[str, Tensor]:
        """Return the losses. For a capturable objective, `batch` is only its rows, on the device.

        A single loss without a name has the key "".
        """
        with self._device_context.autocast():
            outputs = [output.float() for output in self.network(local_inputs)]
        image_count = len(batch.rows if isinstance(batch, Batch) else batch)
        if len(local_inputs) < image_count:
            outputs = [
                gather_embeddings(output.flatten(1), image_count).unflatten(1, output.shape[1:])
                for output in outputs
            ]
        feature_maps = dict(zip(self.objective.needs_feature_maps, outputs[1:], strict=True))
        compute_losses = self.objective.loss if isinstance(batch, Batch) else self.objective
        result = compute_losses(outputs[0].flatten(1), batch, **feature_maps)  # type: ignore[arg-type]
        losses = result if isinstance(result, Mapping) and result else {"": result}
        for name, loss in losses.items():
            if not (isinstance(loss, Tensor) and loss.numel() == 1):
                raise PluginError(
                    "An objective must return a scalar tensor, or a dict of them; "
                    f"`{name or 'loss'}` is {getattr(loss, 'shape', type(loss).__name__)}."
                )
        return {name: loss.reshape(()) for name, loss in losses.items()}  # type: ignore[union-attr]


class TorchStep(TrainingStep):
    """Trains any objective, in mixed precision and across processes if so configured.

    With a capturable objective, a step neither copies from the host nor waits for the device, and
    one GPU replays it as a CUDA graph. The exception is fp16, whose loss scaling must wait.
    """

    def __init__(
        self,
        backbone: Backbone,
        objective: Objective,
        optimizer_config: OptimizerConfig,
        compute: ComputeConfig,
    ) -> None:
        self.device_context = create_device_context(compute)
        device = self.device_context.device
        self._rank, self._world_size = get_rank_and_world_size()
        is_distributed = self._world_size > 1
        operators = DISTRIBUTED_OPERATORS if is_distributed else OPERATORS
        self._normalize_pixels = PixelNormalizer(backbone.preprocessing, device)
        self._network = GraphModule(backbone.graph, operators).to(device)
        # A frozen network keeps its BatchNorm statistics too.
        self._is_network_trained = bool(backbone.graph.get_trainable_weight_names())
        self._network.train(self._is_network_trained)
        self._objective = objective.to(device)

        relative_scales = []
        if optimizer_config.name == "relative":
            relative_scales = self._select_relative_weights(backbone.graph)
        weights = [weight for weight in self._network.parameters() if weight.requires_grad]
        if not [*weights, *objective.parameters()]:
            raise RecipeError(_NO_TRAINABLE_WEIGHTS_MESSAGE)
        self._optimizers = OptimizerGroup(weights, objective, optimizer_config, relative_scales)

        is_fused = not is_distributed and can_fuse_batch_norm(device)
        self._run_network = FusedNetwork(self._network) if is_fused else self._network
        self._local_loss_module = _LossModule(self._run_network, objective, self.device_context)
        self._loss_module: nn.Module = self._local_loss_module
        if is_distributed:
            self._loss_module = DistributedDataParallel(
                self._loss_module,
                forward_sync_buffers=False,
                find_unused_parameters=True,  # an objective may not use every weight in a batch
            )
        needs_loss_scaling = self.device_context.dtype == torch.float16
        self._scaler = torch.amp.GradScaler(device.type, enabled=needs_loss_scaling)

        self._loss_names: list[str] = []
        self._is_capturable = objective.capturable and not (is_distributed or needs_loss_scaling)
        self._run_captured_step = CapturedFunction(self._run_step, "the training step")
        self._run_inference = CapturedFunction(self._embed_batch, "the validation")

    @override
    def train_batch(
        self,
        inputs: Tensor,
        batch: Batch,
        learning_rate: float,
        seed: int,
        device_rows: Tensor | None = None,
    ) -> Tensor:
        image_count = len(batch.rows)
        if image_count < self._world_size:
            raise RecipeError(
                f"A batch has {image_count} images, fewer than the {self._world_size} processes: "
                "raise `batch_size`."
            )
        # The seed and the rate reach a GPU as arguments of a kernel, which is not a copy.
        torch.manual_seed(seed + self._rank)  # each process needs a different dropout mask
        self._optimizers.set_learning_rate(learning_rate)
        if self._is_capturable:
            if device_rows is None:
                device_rows = self.device_context.upload_array(batch.rows)
            run_step = self._run_captured_step if self._optimizers.is_capturable else self._run_step
            loss, *terms = run_step(inputs, device_rows)
        else:
            loss, *terms = self._run_step(inputs[get_rank_slice(image_count)], batch)
        self.named_losses = dict(zip(self._loss_names, terms, strict=True))
        return loss

    @override
    def embed_on_device(self, batches: Iterable[Tensor]) -> np.ndarray | None:
        if self.device_context.device.type == "cpu" or self._world_size > 1:
            return None
        self._network.eval()
        try:
            with torch.no_grad():
                embeddings = [self._run_inference(inputs)[0] for inputs in batches]
        finally:
            self._network.train(self._is_network_trained)
        return torch.cat(embeddings).numpy(force=True)

    @override
    def has_finite_state(self) -> bool:
        if self.device_context.device.type == "cpu":
            return super().has_finite_state()
        tensors = [tensor.detach().float() for tensor in self._get_state_tensors().values()]
        norms = torch._foreach_norm([tensor.to(self.device_context.device) for tensor in tensors])
        return bool(torch.stack(norms).isfinite().all())

    @override
    def compile_network(self) -> None:
        if missing_tool := find_missing_compiler(self.device_context.device):
            raise DependencyError(
                f"{format_option('compile', True)} needs {missing_tool}: install it, or omit the "
                "option."
            )
        self._local_loss_module.network = CompiledNetwork(self._network)

    @override
    def export_graph(self) -> Graph:
        graph = self._network.to_graph()
        if self._objective.needs_feature_maps:
            return graph.extract_subgraph(graph.input_name, graph.output_names[:1])
        return graph

    @override
    def export_objective_weights(self) -> dict[str, np.ndarray]:
        tensors = get_saved_tensors(self._objective)
        return {name: tensor.numpy(force=True).copy() for name, tensor in tensors.items()}

    @override
    def export_state(self) -> dict[str, np.ndarray]:
        tensors = self._get_state_tensors()
        state = dict(zip(tensors, start_download([*tensors.values()])(), strict=True))
        state |= self._optimizers.export_custom_state()
        if scaler := self._scaler.state_dict():
            state[_LOSS_SCALER_KEY] = np.array([scaler["scale"], scaler["_growth_tracker"]])
        return state

    @override
    @torch.no_grad()
    def load_state(self, state: dict[str, np.ndarray]) -> None:
        for name, tensor in self._get_state_tensors().items():
            # A constant may be missing, if the release that saved `state` imported it differently.
            if name in state or tensor.requires_grad:
                tensor.copy_(torch.tensor(state[name]))
        self._optimizers.load_custom_state(state)
        if _LOSS_SCALER_KEY in state:
            scale, growth_count = state[_LOSS_SCALER_KEY].tolist()
            saved_values = {"scale": scale, "_growth_tracker": int(growth_count)}
            self._scaler.load_state_dict(self._scaler.state_dict() | saved_values)

    def _run_step(self, local_inputs: Tensor, batch: Batch | Tensor) -> list[Tensor]:
        try:
            with torch.no_grad():
                local_inputs = self._objective.augment_images(local_inputs)
            losses = self._loss_module(self._normalize_pixels(local_inputs), batch)
            loss = functools.reduce(torch.add, losses.values())
            if not loss.requires_grad:
                raise RecipeError(_NO_TRAINABLE_WEIGHTS_MESSAGE)
            self._scaler.scale(loss).backward()
            for optimizer in self._optimizers:
                self._scaler.unscale_(optimizer)  # before any clipping
                self._scaler.step(optimizer)
            self._scaler.update()
        finally:
            for optimizer in self._optimizers:
                optimizer.zero_grad()  # also those of a failed capture, which hold no values
        self._loss_names = [name for name in losses if name]
        return [loss.detach(), *(losses[name].detach() for name in self._loss_names)]

    def _embed_batch(self, inputs: Tensor) -> list[Tensor]:
        with self.device_context.autocast():
            return [self._run_network(self._normalize_pixels(inputs))[0].float().flatten(1)]

    def _select_relative_weights(self, graph: Graph) -> list[tuple[Tensor, Tensor]]:
        """Freeze the weights that have no scales, and return (weight, scales) for the others."""
        tensors = self._network.requires_grad_(False).get_tensors()
        device = self.device_context.device
        return [
            (tensors[name].requires_grad_(), torch.tensor(scales, device=device))
            for name, scales in compute_weight_scales(graph).items()
        ]

    def _get_state_tensors(self) -> dict[str, Tensor]:
        network_tensors = self._network.get_tensors()
        objective_tensors = get_saved_tensors(self._objective)
        return {
            **{f"network/{name}": tensor for name, tensor in network_tensors.items()},
            **{f"objective/{name}": tensor for name, tensor in objective_tensors.items()},
            **self._optimizers.get_state_tensors(),
        }
