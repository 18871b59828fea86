"""Compare an engine's outputs for an imported graph with ONNX Runtime's for the original model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx

from kinbase.errors import UnsupportedModelError
from kinbase.graph import Graph
from kinbase.graph.formats.onnx_export import compile_on_onnx_runtime
from kinbase.graph.formats.onnx_inputs import ImageInput
from kinbase.graph.formats.onnx_normalization import normalize_model
from kinbase.graph.onnx_runtime import open_session
from kinbase.graph.preprocessing import has_builtin_scaling
from kinbase.graph.verification import GraphCompiler, GraphFunction

_IMAGE_COUNT = 2
# The images of each batch. The third is a repetition, which ONNX Runtime need not compute.
_BATCHES = ([0], [0, 1, 0])
# Limits of the error's norm, relative to the expected embedding's.
_FLOAT32_TOLERANCE = 1e-3
_FLOAT16_TOLERANCE = 3e-2  # ONNX Runtime rounds such a model's values, and kinbase does not
_FLOAT16_TYPES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


@dataclass(frozen=True, eq=False)
class OnnxReference:
    """An ONNX model, and the graph that was imported from it.

    Attributes:
        name: The model's name in error messages.
        sha256: The hash of the model.
        read_model: Reads the model again. It is not kept, since it is as large as the graph.
        image_input: The model's input.
        graph: The imported graph, without `references`.
    """

    name: str
    sha256: str
    read_model: Callable[[], onnx.ModelProto]
    image_input: ImageInput
    graph: Graph

    def compare_engine(self, engine_name: str, compile_graph: GraphCompiler) -> None:
        """Run the graph at two batch sizes, and compare each embedding with ONNX Runtime's.

        Raises:
            UnsupportedModelError: An embedding differs, or the model does not run.
        """
        expected, tolerance = self._expected_embeddings
        if not np.isfinite(expected).all():
            return  # the encoder reports such embeddings, with their usual causes
        run_graph = compile_graph(self.graph, self.image_input.height, self.image_input.width)
        for indices in _BATCHES:
            [actual] = run_graph(self._images[indices])
            if not _is_close(actual, expected[indices], tolerance):
                location = self._find_first_difference(compile_graph, indices, tolerance)
                raise self._make_mismatch_error(engine_name, location, len(indices))

    @cached_property
    def _images(self) -> np.ndarray:
        shape = (_IMAGE_COUNT, 3, self.image_input.height, self.image_input.width)
        pixels = np.random.default_rng(0).integers(0, 256, shape).astype(np.float32)
        if self.image_input.dtype.kind in "iu" or has_builtin_scaling(self.graph):
            return pixels
        return pixels / 128 - 1

    @cached_property
    def _expected_embeddings(self) -> tuple[np.ndarray, float]:
        """ONNX Runtime's (N, D) embeddings of `_images`, and their tolerance."""
        model = self._read_normalized_model()
        tolerance = _FLOAT16_TOLERANCE if _uses_float16(model) else _FLOAT32_TOLERANCE
        try:
            run_model = self._open_model(model)
            batches = [run_model(batch) for batch in self._split_images()]
        except Exception:  # ONNX Runtime's errors have no common base class
            # It lacks some operators in float64, in bfloat16 and in early opsets.
            return self._run_converted_model(), _FLOAT32_TOLERANCE
        batch_size = self.image_input.batch_size or 1
        rows = np.concatenate([output.reshape(batch_size, -1) for [output] in batches])
        expected = rows[: len(self._images)].astype(np.float32)
        has_shape_arithmetic = any(node.op_type == "Shape" for node in model.graph.node)
        if has_shape_arithmetic and not self.image_input.batch_size:
            self._check_batch_independence(run_model, expected, tolerance)
        return expected, tolerance

    def _check_batch_independence(
        self, run_model: GraphFunction, expected: np.ndarray, tolerance: float
    ) -> None:
        """Refuse a model that mixes the images of a batch, although it was imported for one."""
        indices = _BATCHES[-1]
        try:
            [actual] = run_model(self._images[indices])
        except Exception:  # it declares a dynamic batch size, but is for one image
            return
        expected = expected[indices]
        if actual.size != expected.size or _is_close(actual, expected, tolerance):
            return

        def compile_model(graph: Graph, height: int, width: int) -> GraphFunction:
            return self._open_model(self._read_normalized_model(graph.output_names))

        location = self._find_first_difference(compile_model, indices, tolerance)
        raise self._make_mismatch_error("ONNX Runtime", location, len(indices))

    def _read_normalized_model(self, output_names: Sequence[str] = ()) -> onnx.ModelProto:
        """Return the model with `output_names` as its outputs, or else with its embedding."""
        model = self.read_model()
        normalize_model(model, self.name)
        if output_names:
            model.graph.ClearField("output")
            model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, output_names))
        return model

    def _open_model(self, model: onnx.ModelProto) -> GraphFunction:
        session = open_session(model.SerializeToString(), optimize=False)

        def run_model(images: np.ndarray) -> list[np.ndarray]:
            if self.image_input.channels_last:
                images = images.transpose(0, 2, 3, 1)
            images = np.ascontiguousarray(images, self.image_input.dtype)
            return list(session.run(None, {self.image_input.name: images}))

        return run_model

    def _split_images(self) -> list[np.ndarray]:
        """Return `_images` in batches of the model's fixed size, or else of one image."""
        batch_size = self.image_input.batch_size or 1
        return [
            self._images.take(range(start, start + batch_size), axis=0, mode="wrap")
            for start in range(0, len(self._images), batch_size)
        ]

    def _run_converted_model(self) -> np.ndarray:
        """Return ONNX Runtime's embeddings for the graph itself, which checks only the engine."""
        size = (self.image_input.height, self.image_input.width)
        try:
            run_graph = compile_on_onnx_runtime(self.graph, *size)
            return np.stack([run_graph(image[None])[0].ravel() for image in self._images])
        except Exception as error:
            raise UnsupportedModelError(f"{self.name} does not run: {str(error)[:300]}") from None

    def _find_first_difference(
        self, compile_graph: GraphCompiler, indices: list[int], tolerance: float
    ) -> str:
        """Describe the first node whose output for the first image differs, or else the last."""
        descriptions = {
            name: f"{node.op_type} {name}"
            for node in self.read_model().graph.node
            for name in node.output
        }
        names = [node.output for node in self.graph.nodes if node.output in descriptions]
        size = (self.image_input.height, self.image_input.width)
        try:
            run_model = self._open_model(self._read_normalized_model(names))
            expected_values = run_model(self._split_images()[0])
            run_graph = compile_graph(replace(self.graph, output_names=names), *size)
            actual_values = run_graph(self._images[indices])
        except Exception:  # an engine may be unable to output some values
            return descriptions[names[-1]]
        batch_size = len(indices)
        model_batch_size = self.image_input.batch_size or 1
        for name, actual, expected in zip(names, actual_values, expected_values, strict=True):
            if batch_size == model_batch_size == 1:
                is_close = _is_close(actual, expected.reshape(1, -1), tolerance)
            elif actual.shape[:1] == (batch_size,) and expected.shape[:1] == (model_batch_size,):
                is_close = _is_close(actual[0], expected[:1].reshape(1, -1), tolerance)
            else:
                continue
            if expected.dtype.kind == "f" and not is_close:
                return descriptions[name]
        return descriptions[names[-1]]

    def _make_mismatch_error(
        self, engine_name: str, location: str, batch_size: int
    ) -> UnsupportedModelError:
        if batch_size > 1:
            return UnsupportedModelError(
                f"{self.name} gives an image another embedding in a batch than alone, starting at "
                f"its {location}: export it in evaluation mode, with no layer that mixes images."
            )
        return UnsupportedModelError(
            f"{self.name} gives other values with {engine_name} than with ONNX Runtime, starting "
            f"at its {location}: export it in evaluation mode, or replace that layer."
        )


def _is_close(actual: np.ndarray, expected_rows: np.ndarray, tolerance: float) -> bool:
    """Return whether `actual`, of any shape, has the values of the (N, D) `expected_rows`."""
    if actual.size != expected_rows.size:
        return False
    # Masked attention logits are infinite.
    actual_rows, expected_rows = np.nan_to_num(
        np.array([actual.reshape(expected_rows.shape), expected_rows], float), posinf=0, neginf=0
    )
    errors = np.linalg.norm(actual_rows - expected_rows, axis=1)
    return bool((errors <= tolerance * np.linalg.norm(expected_rows, axis=1)).all())


def _uses_float16(model: onnx.ModelProto) -> bool:
    element_types = [
        model.graph.input[0].type.tensor_type.elem_type,
        *(tensor.data_type for tensor in model.graph.initializer),
        *(
            attribute.i
            for node in model.graph.node
            for attribute in node.attribute
            if node.op_type == "Cast" and attribute.name == "to"
        ),
    ]
    return any(element_type in _FLOAT16_TYPES for element_type in element_types)
