"""Build a graph from a PyTorch state dict, layer by layer. Sizes are read from the weights."""

from itertools import count

import numpy as np

from kinbase.graph import Graph


class GraphBuilder:
    """Adds layers to a graph. `key` is a layer's path in the state dict, such as "layer1.0.bn1".

    Each `add_` method applies its layer to the value named `value` and returns the output's name.
    It raises `KeyError` if the state dict lacks one of the layer's weights.
    """

    def __init__(self, state_dict: dict[str, np.ndarray]) -> None:
        self._state_dict = state_dict
        self._graph = Graph("data")

    @property
    def input_name(self) -> str:
        """The name of the graph's input."""
        return self._graph.input_name

    def has_layer(self, key: str) -> bool:
        """Return whether the state dict has a weight for the layer `key`."""
        return f"{key}.weight" in self._state_dict

    def count_layers(self, key_template: str) -> int:
        """Count the layers, numbered from 0, that match a template such as "layer1.{}.conv1"."""
        return next(index for index in count() if not self.has_layer(key_template.format(index)))

    def add_node(self, op_type: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        """Add any ONNX operator, with a generated output name."""
        output = f"{op_type}_{len(self._graph.nodes)}"
        return self._graph.add_node(op_type, output, *inputs, **attributes)

    def add_conv(
        self, value: str, key: str, stride: int = 1, depthwise: bool = False, padded: bool = True
    ) -> str:
        """Add a convolution. With `padded`, its input is padded by half the kernel size."""
        filters = self._state_dict[f"{key}.weight"]
        return self.add_node(
            "Conv",
            value,
            *self._import_weight_and_bias(key),
            group=len(filters) if depthwise else 1,
            strides=[stride] * 2,
            pads=[filters.shape[-1] // 2 if padded else 0] * 4,
        )

    def add_max_pool(self, value: str, size: int, ceil_mode: bool = False) -> str:
        """Add max pooling with a stride of 2. With `ceil_mode`, a partial last window counts."""
        return self.add_node(
            "MaxPool", value, kernel_shape=[size] * 2, strides=[2, 2], ceil_mode=int(ceil_mode)
        )

    def add_batch_norm(self, value: str, key: str, freeze_scale: bool = False) -> str:
        """Add a BatchNorm. One saved with `affine=False` gets a frozen identity scale and shift."""
        scale_name = f"{key}.weight"
        shift_name = f"{key}.bias"
        if not self.has_layer(key):
            running_mean = self._state_dict[f"{key}.running_mean"]
            self._state_dict[scale_name] = np.ones_like(running_mean)
            self._state_dict[shift_name] = np.zeros_like(running_mean)
            self._graph.frozen_weight_names |= {scale_name, shift_name}
        if freeze_scale:
            self._graph.frozen_weight_names |= {scale_name}
        weight_names = self._import_weights(key, "weight", "bias", "running_mean", "running_var")
        return self.add_node("BatchNormalization", value, *weight_names)

    def add_prelu(self, value: str, key: str) -> str:
        """Add a PReLU."""
        return self.add_node("PRelu", value, *self._import_weights(key, "weight"))

    def add_linear(self, value: str, key: str) -> str:
        """Flatten `value` and add a fully connected layer."""
        flattened = self.add_node("Flatten", value)
        return self.add_node("Gemm", flattened, *self._import_weight_and_bias(key), transB=1)

    def add_conv_batch_norm(self, value: str, key: str, stride: int = 1) -> str:
        """Add an `nn.Sequential` that starts with a convolution and a BatchNorm."""
        return self.add_batch_norm(self.add_conv(value, f"{key}.0", stride), f"{key}.1")

    def build_graph(self, *output_names: str) -> Graph:
        """Return the finished graph."""
        self._graph.output_names = list(output_names)
        self._graph.reshape_prelu_slopes()
        return self._graph

    def _import_weights(self, key: str, *suffixes: str) -> list[str]:
        names = [f"{key}.{suffix}" for suffix in suffixes]
        self._graph.weights |= {name: self._state_dict[name] for name in names}
        return names

    def _import_weight_and_bias(self, key: str) -> list[str]:
        if f"{key}.bias" in self._state_dict:
            return self._import_weights(key, "weight", "bias")
        return self._import_weights(key, "weight")
