"""Deliver a batch source's input to the training device, and keep it there if it fits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kinbase.backends.cuda_graphs import CapturedFunction
from kinbase.backends.torch_device import DeviceContext
from kinbase.concurrency import prefetch_map
from kinbase.training.data.batch_sources import BatchSource
from kinbase.training.random_streams import RandomStream, create_rng
from kinbase.training.samplers import Batch

_MAX_RESIDENT_FRACTION = 0.25  # of the GPU's free memory; the activations need the rest
_RESIDENT_WINDOW_STEPS = 32
_CHUNK_SIZE = 256  # images


class LoadedBatch(NamedTuple):
    """All that one step needs, apart from the learning rate.

    Attributes:
        batch: The sampler's batch.
        seed: The seed of the engine's random operators.
        tensors: On the device: `rows`, the augmentation's parameters, and either the stored
            `inputs` or their `resident_indices`.
    """

    batch: Batch
    seed: int
    tensors: dict[str, Tensor]


class _HostBatch(NamedTuple):
    batch: Batch
    seed: int
    arrays: dict[str, np.ndarray]


class BatchLoader:
    """Loads batches in windows: runs of steps between which the host copies nothing to the device.

    A window has one step unless the data is resident on the device. The results are the same.

    Args:
        source: The input of the trained layers.
        device_context: The training device.
        seed: The seed of the run.
    """

    def __init__(self, source: BatchSource, device_context: DeviceContext, seed: int) -> None:
        self._source = source
        self._device_context = device_context
        self._seed = seed
        self._resident_training_inputs: Tensor | None = None
        self._resident_validation_inputs: Tensor | None = None
        self._tensor_names: list[str] = []
        self._decode_batch = CapturedFunction(self._decode_tensors, "the augmentation")

        training_row_count = source.view_count * source.training_image_count
        row_count = training_row_count + source.validation_image_count
        row_bytes = source.read_validation_inputs(np.arange(1)).nbytes
        if fits_on_device(row_count * row_bytes, device_context.device):
            self._resident_training_inputs = self._upload_rows(
                self._read_training_rows, training_row_count
            )
            self._resident_validation_inputs = self._upload_rows(
                source.read_validation_inputs, source.validation_image_count
            )

    def load_windows(
        self, batches: Iterable[Batch], first_step: int
    ) -> Iterator[list[LoadedBatch]]:
        """Yield the batches of consecutive steps, while threads prepare the following windows."""
        step_count = 1 if self._resident_training_inputs is None else _RESIDENT_WINDOW_STEPS
        windows = batched(enumerate(batches, first_step), step_count)
        return map(self._upload_window, prefetch_map(self._read_window, windows))

    def build_inputs(self, loaded_batch: LoadedBatch) -> Tensor:
        """Return the augmented input of a step, before the backbone's pixel normalisation."""
        self._tensor_names = list(loaded_batch.tensors)  # the same for every batch
        [inputs] = self._decode_batch(*loaded_batch.tensors.values())
        return inputs

    def load_validation_inputs(self, batch_size: int) -> Iterator[Tensor]:
        """Yield the input for all validation images, in order."""
        for indices in _split_range(self._source.validation_image_count, batch_size):
            if self._resident_validation_inputs is None:
                array = self._source.read_validation_inputs(indices)
                stored_inputs = self._device_context.upload_array(array)
            else:
                stored_inputs = self._resident_validation_inputs[indices[0] : indices[-1] + 1]
            yield self._source.decode_inputs(stored_inputs)

    def _read_window(self, steps_and_batches: Sequence[tuple[int, Batch]]) -> list[_HostBatch]:
        return [self._read_batch(step, batch) for step, batch in steps_and_batches]

    def _read_batch(self, step: int, batch: Batch) -> _HostBatch:
        source = self._source
        image_count = len(batch.rows)
        view_rng = create_rng(self._seed, RandomStream.VIEW_SELECTION, step)
        view_indices = view_rng.integers(source.view_count, size=image_count)
        step_rng = create_rng(self._seed, RandomStream.TRAINING_STEP, step)
        arrays = {"rows": batch.rows, **source.sample_augmentation(image_count, step_rng)}
        if self._resident_training_inputs is None:
            arrays["inputs"] = source.read_training_inputs(batch.rows, view_indices)
        else:
            arrays["resident_indices"] = view_indices * source.training_image_count + batch.rows
        return _HostBatch(batch, int(step_rng.integers(2**31)), arrays)

    def _upload_window(self, window: list[_HostBatch]) -> list[LoadedBatch]:
        """Copy each kind of array once, for all steps."""
        loaded_batches = [LoadedBatch(batch, seed, {}) for batch, seed, _ in window]
        for name in window[0].arrays:
            arrays = [host_batch.arrays[name] for host_batch in window]
            joined_array = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
            tensors = self._device_context.upload_array(joined_array).split([*map(len, arrays)])
            for loaded_batch, tensor in zip(loaded_batches, tensors, strict=True):
                loaded_batch.tensors[name] = tensor
        return loaded_batches

    def _decode_tensors(self, *values: Tensor) -> list[Tensor]:
        tensors = dict(zip(self._tensor_names, values, strict=True))
        if self._resident_training_inputs is None:
            stored_inputs = tensors["inputs"]
        else:
            stored_inputs = self._resident_training_inputs[tensors["resident_indices"]]
        inputs = self._source.decode_inputs(stored_inputs)
        return [self._source.apply_augmentation(inputs, tensors)]

    def _read_training_rows(self, resident_indices: np.ndarray) -> np.ndarray:
        view_indices, indices = np.divmod(resident_indices, self._source.training_image_count)
        return self._source.read_training_inputs(indices, view_indices)

    def _upload_rows(self, read_rows: Callable[[np.ndarray], np.ndarray], row_count: int) -> Tensor:
        first_row = self._device_context.upload_array(read_rows(np.arange(1)))
        rows = first_row.new_empty(row_count, *first_row.shape[1:])
        for indices in _split_range(row_count, _CHUNK_SIZE):
            rows[indices[0] : indices[-1] + 1] = self._device_context.upload_array(
                read_rows(indices)
            )
        return rows


def fits_on_device(byte_count: int, device: torch.device) -> bool:
    """Return whether to keep this much data on `device`. A CPU reads it from its files."""
    if device.type != "cuda":
        return False
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return byte_count <= _MAX_RESIDENT_FRACTION * free_bytes


def _split_range(length: int, chunk_size: int) -> list[np.ndarray]:
    return np.split(np.arange(length), range(chunk_size, length, chunk_size))
