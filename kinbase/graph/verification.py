"""Verify, once for each file and engine, that an imported graph computes what its file does."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from kinbase.cache.directories import get_home_directory
from kinbase.graph import Graph
from kinbase.io.hashing import compute_fingerprint

# Increment this when a change to the import or to an engine may alter a result.
_VERIFICATION_VERSION = 1

# Maps float32 images of shape (N, 3, H, W) to a graph's outputs.
GraphFunction = Callable[[np.ndarray], list[np.ndarray]]
# Takes a graph and the height and width of its input.
GraphCompiler = Callable[[Graph, int, int], GraphFunction]

_verified_keys: set[str] = set()  # so that a read-only home directory costs one check a process


def verify_graph(
    graph: Graph, engine_name: str, engine_version: str, compile_graph: GraphCompiler
) -> None:
    """Compare an engine with ONNX Runtime on each ONNX model that `graph` was imported from.

    A success is recorded under the model's hash, and is not checked again.

    Args:
        graph: An imported graph, or any graph derived from one. Others need no verification.
        engine_name: The engine, as error messages name it.
        engine_version: The version of its library.
        compile_graph: Loads a graph into the engine, in float32.

    Raises:
        UnsupportedModelError: The outputs differ. The message names the first node that does.
    """
    for reference in graph.references:
        key = compute_fingerprint(
            _VERIFICATION_VERSION, reference.sha256, engine_name, engine_version
        )
        marker_path = get_home_directory() / "models" / "verified" / key
        if key in _verified_keys or marker_path.exists():
            continue
        reference.compare_engine(engine_name, compile_graph)
        _verified_keys.add(key)
        with suppress(OSError):
            marker_path.parent.mkdir(parents=True, exist_ok=True)
            marker_path.touch()
