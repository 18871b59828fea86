"""Run a backbone on aligned crops."""

from collections.abc import Callable

import numpy as np

from kinbase.alignment.settings import Settings
from kinbase.backends.runner import GraphProvider, Runner, open_runner, start_batches
from kinbase.errors import ModelError, format_option
from kinbase.graph import Graph
from kinbase.graph.batch_norm import optimize_for_inference
from kinbase.graph.preprocessing import Preprocessing
from kinbase.graph.quantization import quantize_graph
from kinbase.models.loading import Backbone
from kinbase.progress import logger


class CropEncoder:
    """Maps aligned crops to embeddings. The network loads on first use, and stays loaded.

    Args:
        backbone: The network, or a function that reads it. The function is not called if the
            compiled network is cached.
        settings: The engine, device, precision and batch size.
        cache_key: The key under which the compiled network is cached, or "" to not cache it.
        log_compute: Whether to log the engine, device and precision when the network loads.
    """

    def __init__(
        self,
        backbone: Backbone | Callable[[], Backbone],
        settings: Settings,
        cache_key: str = "",
        log_compute: bool = False,
    ) -> None:
        self._backbone = backbone
        self._settings = settings
        self._cache_key = cache_key
        self._log_compute = log_compute
        self._runner: Runner | None = None

    def load(self) -> Runner:
        """Load the network, unless it is loaded, and return its runner."""
        if self._runner is None:
            compute = self._settings.compute
            if self._log_compute:
                logger.info("Embedding with %s.", compute.resolve_auto_settings())
            self._runner = open_runner(GraphProvider(self._read_graph, self._cache_key), compute)
        return self._runner

    @property
    def is_asynchronous(self) -> bool:
        """Whether the network is loaded, and `start_encoding` returns before it has run."""
        return self._runner is not None and self._runner.is_asynchronous

    def encode(self, crops: np.ndarray) -> np.ndarray:
        """Return the unnormalized (N, D) embeddings of RGB uint8 crops, (N, 112, 112, 3)."""
        return self.start_encoding(crops)()

    def start_encoding(self, crops: np.ndarray) -> Callable[[], np.ndarray]:
        """Start to compute `encode(crops)`, and return a function that waits for the result."""
        runner = self.load()
        inputs = runner.preprocessing.resize_crops(crops)
        wait_for_outputs = start_batches(runner, inputs, self._settings.batch_size)

        def wait_for_embeddings() -> np.ndarray:
            [outputs] = wait_for_outputs()
            embeddings = outputs.reshape(len(outputs), -1)
            if not np.isfinite(embeddings).all():
                raise ModelError(
                    "The model's embeddings are not finite: check its weights and "
                    f"{format_option('input_scaling')}, or try "
                    f"{format_option('precision', 'fp32')}."
                )
            return embeddings

        return wait_for_embeddings

    def _read_graph(self) -> tuple[Graph, Preprocessing]:
        backbone = self._backbone() if callable(self._backbone) else self._backbone
        graph = backbone.graph
        if self._settings.precision == "int8":
            graph = quantize_graph(optimize_for_inference(graph), backbone.int8_ranges or {})
        return graph, backbone.preprocessing
