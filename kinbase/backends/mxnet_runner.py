"""Run a checkpoint's original symbol on MXNet, in fp32."""

from dataclasses import replace
from typing import Any, override

import numpy as np

from kinbase.backends.compute import ComputeConfig
from kinbase.backends.mxnet_runtime import import_mxnet
from kinbase.backends.runner import GraphProvider, Runner
from kinbase.graph import Graph
from kinbase.graph.formats.mxnet_export import get_mxnet_arrays, get_mxnet_symbol


class GluonNetwork:
    """A graph's MXNet symbol and weights on a device.

    Attributes:
        mx: The `mxnet` module.
        context: The device.
        block: The network, as a hybridized `SymbolBlock`.
        parameters: The block's parameters, under the graph's weight names.
    """

    def __init__(self, graph: Graph, compute: ComputeConfig) -> None:
        self.mx = import_mxnet()
        gpu_index = replace(compute, engine="mxnet").resolve_auto_settings().select_gpu()
        self.context = self.mx.cpu() if gpu_index is None else self.mx.gpu(gpu_index)
        symbol = self.mx.sym.load_json(get_mxnet_symbol(graph))
        self.block = self.mx.gluon.SymbolBlock(symbol, self.mx.sym.var(graph.input_name))
        self.parameters = self.block.collect_params()
        arrays = {name: self.to_device(array) for name, array in get_mxnet_arrays(graph).items()}
        self.parameters.load_dict(arrays, self.context, cast_dtype=True)
        self.block.hybridize()

    def to_device(self, values: np.ndarray) -> Any:
        """Return `values` as a float32 `NDArray` on the network's device."""
        # `mx.nd.array` checks for sparse input through a deprecated SciPy module.
        return self.mx.nd.ndarray.array(np.ascontiguousarray(values, np.float32), self.context)


class MXNetRunner(Runner):
    """Runs a graph that was imported from MXNet."""

    batch_size = 32

    def __init__(self, provider: GraphProvider, compute: ComputeConfig) -> None:
        graph, self.preprocessing = provider.load()
        self._network = GluonNetwork(graph, compute)

    @override
    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        pixels = images.transpose(0, 3, 1, 2).astype(np.float32)
        inputs = self._network.to_device(self.preprocessing.normalize_pixels(pixels))
        result = self._network.block(inputs)
        outputs = result if isinstance(result, list) else [result]
        return [output.asnumpy() for output in outputs]
