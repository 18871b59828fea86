"""Convert a PyTorch module to ONNX by tracing, and verify the result against the module."""

from __future__ import annotations

import copy
import hashlib
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import torch

from kinbase.constants import CROP_SIZE
from kinbase.errors import UnsupportedModelError
from kinbase.graph.formats.onnx_export import OPSET_VERSION, compile_on_onnx_runtime
from kinbase.graph.formats.onnx_import import graph_from_onnx
from kinbase.graph.formats.torch_rewrites import ExportableFunctionMode
from kinbase.graph.onnx_runtime import open_session

if TYPE_CHECKING:
    from onnxscript import ir

_INPUT_NAME = "images"
_TRACING_BATCH_SIZE = 2
_VERIFICATION_BATCH_SIZE = 3
_RELATIVE_TOLERANCE = 1e-3


class TracedModule:
    """A user's module as a model source. It is traced on first use, and is never modified.

    Args:
        module: A `torch.nn.Module` that takes (N, 3, H, W) images. Its optional attribute
            `input_size` gives H and W; the default is `CROP_SIZE`.
        name: The name that error messages show.

    Raises:
        UnsupportedModelError: `module` is not a `torch.nn.Module`.
    """

    def __init__(self, module: object, name: str) -> None:
        if not isinstance(module, torch.nn.Module):
            raise UnsupportedModelError(
                f"{name} gives a {type(module).__name__}, not a torch.nn.Module."
            )
        self._module = _unwrap_module(module)
        self._name = name

    @cached_property
    def sha256(self) -> str:
        """A hash of the traced operators and tensors, which needs no conversion to ONNX."""
        program = self._exported_program
        digest = hashlib.sha256(f"{program.graph} {self._generate_images(1).shape}".encode())
        for name, tensor in {**program.state_dict, **program.constants}.items():
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            digest.update(tensor.numpy(force=True).tobytes())
        return digest.hexdigest()

    def export_verified_onnx(self) -> onnx.ModelProto:
        """Return the ONNX model, having compared it with the module on another batch.

        A trace records one path through the code, which other inputs might not take.

        Raises:
            UnsupportedModelError: The module cannot be traced, or the outputs differ.
        """
        return onnx.load_from_string(self._verified_onnx)

    @cached_property
    def _verified_onnx(self) -> bytes:
        serialized_onnx = self._serialized_onnx
        images = self._generate_images(_VERIFICATION_BATCH_SIZE)
        try:
            expected = self._inference_copy(images).numpy(force=True)
            actual = _run_trace(serialized_onnx, images.numpy(), self._name).reshape(expected.shape)
            tolerance = _RELATIVE_TOLERANCE * np.linalg.norm(expected)
            outputs_match = bool(np.linalg.norm(actual - expected) <= tolerance)
        except UnsupportedModelError:
            raise
        except Exception:  # the user's code may raise any type
            outputs_match = False
        if not outputs_match:
            raise UnsupportedModelError(
                f"A trace of {self._name} does not reproduce its outputs: its `forward` must be "
                "deterministic, and take the same path for all images and batch sizes."
            )
        return serialized_onnx

    @cached_property
    def _inference_copy(self) -> torch.nn.Module:
        """A float32 copy on the CPU, so that the caller's module keeps its device and mode."""
        return _EmbeddingSelector(copy.deepcopy(self._module)).cpu().float().eval()

    @cached_property
    def _exported_program(self) -> torch.export.ExportedProgram:
        # Without gradients, PyTorch's attention layers use a fused operator.
        with self._translate_export_errors(), torch.enable_grad():
            return torch.export.export(
                self._inference_copy.requires_grad_(),
                (self._generate_images(_TRACING_BATCH_SIZE),),
                dynamic_shapes=({0: torch.export.Dim.AUTO},),
            )

    @cached_property
    def _serialized_onnx(self) -> bytes:
        from onnxscript import ir, optimizer

        program = self._exported_program
        with self._translate_export_errors():
            exported = torch.onnx.export(
                program,
                input_names=[_INPUT_NAME],
                opset_version=OPSET_VERSION,
                optimize=False,  # it would fold BatchNorm, which training needs
                verbose=False,
            )
            assert exported is not None
            for node in list(exported.model.graph):
                _remove_synthetic_bias(node)
            optimizer.fold_constants(exported.model, onnx_shape_inference=True)
            optimizer.remove_unused_nodes(exported.model)
        return bytes(ir.to_proto(exported.model).SerializeToString())

    def _generate_images(self, count: int) -> torch.Tensor:
        input_size = getattr(self._module, "input_size", CROP_SIZE)  # S, (H, W) or (C, H, W)
        height, width = np.resize(np.ravel(input_size)[-2:], 2)
        rng = np.random.default_rng(count)
        return torch.from_numpy(rng.standard_normal((count, 3, height, width), np.float32))

    @contextmanager
    def _translate_export_errors(self) -> Iterator[None]:
        """Silence the exporters, and report a failure in one sentence."""
        try:
            with (
                warnings.catch_warnings(),
                _silence_logger("torch.onnx"),
                _silence_logger("onnxscript"),
            ):
                warnings.simplefilter("ignore", UserWarning)
                yield
        except Exception as error:  # the user's code may raise any type
            cause = error.__cause__ if isinstance(error, torch.onnx.OnnxExporterError) else None
            reason = str(cause or error).partition("\n")[0][:300]
            raise UnsupportedModelError(
                f"{self._name} cannot be traced ({reason}). It receives "
                f"N×3×{CROP_SIZE}×{CROP_SIZE} images, unless it has another `input_size`."
            ) from error


class _EmbeddingSelector(torch.nn.Module):
    """Returns only the first 2-D output of a module, or its first output if none is 2-D."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network  # this name is the prefix of the stored weights' names

    def forward(self, images: torch.Tensor) -> Any:
        with ExportableFunctionMode() if torch.compiler.is_exporting() else nullcontext():
            result = self.network(images)
        if isinstance(result, torch.Tensor):
            return result
        outputs = list(result.values() if isinstance(result, dict) else result)
        return next((output for output in outputs if getattr(output, "ndim", 0) == 2), outputs[0])


def _run_trace(serialized_onnx: bytes, images: np.ndarray, model_name: str) -> np.ndarray:
    """Run a trace on any number of images, even if `len(images)` has fixed its batch size."""
    try:
        return np.asarray(open_session(serialized_onnx).run(None, {_INPUT_NAME: images})[0])
    except Exception:  # ONNX Runtime's errors have no common base class
        graph, _ = graph_from_onnx(onnx.load_from_string(serialized_onnx), model_name)
        return compile_on_onnx_runtime(graph, *images.shape[2:])(images)[0]


def _unwrap_module(module: torch.nn.Module) -> torch.nn.Module:
    """Remove any wrappers for data parallelism and `torch.compile`."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrap_module(module.module)
    original = getattr(module, "_orig_mod", None)
    return module if original is None else _unwrap_module(original)


@contextmanager
def _silence_logger(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


def _remove_synthetic_bias(node: ir.Node) -> None:
    """Remove the zero bias that the exporter adds to a convolution, since it would be trained."""
    bias = node.inputs[2] if node.op_type == "Conv" and len(node.inputs) > 2 else None
    expansion = bias.producer() if bias is not None else None
    if expansion is None or expansion.op_type != "Expand" or expansion.inputs[0] is None:
        return
    scalar = expansion.inputs[0].producer()
    if scalar is not None and scalar.op_type == "CastLike":
        node.resize_inputs(2)
