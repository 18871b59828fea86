"""SphereFace-20, with the state dict keys of clcarwin/sphereface_pytorch."""

import math

import numpy as np

from kinbase.constants import CROP_SIZE, SMALL_CROP_SIZE
from kinbase.graph import Graph
from kinbase.graph.architectures.builder import GraphBuilder
from kinbase.graph.preprocessing import NARROW_WIDTH

# The height and width of the published network's input, and of Dahan and Keller's.
PUBLISHED_INPUT_SIZE = (CROP_SIZE, NARROW_WIDTH)
SQUARE_INPUT_SIZE = (SMALL_CROP_SIZE, SMALL_CROP_SIZE)

# Each stage is a strided convolution, numbered 1, and then residual units of two convolutions.
_UNITS_PER_STAGE = (1, 2, 4, 1)

# He initialisation preserves the activations' scale if each residual unit adds little to them.
# Each stage reduces that scale, or the output layer's 21,504 inputs would make SGD unstable.
_HE_GAIN = 1.37
_RESIDUAL_OUTPUT_GAIN = 0.3
_DOWNSAMPLING_GAIN = 0.85
_OUTPUT_LAYER_GAIN = 1.5


def build_sphereface(builder: GraphBuilder) -> Graph:
    """Return the network without its classification head."""

    def add_layer(value: str, stage: int, layer_number: int, stride: int = 1) -> str:
        value = builder.add_conv(value, f"conv{stage}_{layer_number}", stride)
        return builder.add_prelu(value, f"relu{stage}_{layer_number}")

    features = builder.input_name
    for stage, unit_count in enumerate(_UNITS_PER_STAGE, 1):
        features = add_layer(features, stage, 1, stride=2)
        for unit_number in range(1, unit_count + 1):
            residual = add_layer(features, stage, 2 * unit_number)
            residual = add_layer(residual, stage, 2 * unit_number + 1)
            features = builder.add_node("Add", features, residual)
    return builder.build_graph(builder.add_linear(features, "fc5"))


def infer_sphereface_input_size(state_dict: dict[str, np.ndarray]) -> tuple[int, int]:
    """Return the height and width that the size of the output layer implies."""
    position_count = state_dict["fc5.weight"].shape[1] // len(state_dict["conv4_3.weight"])
    is_square = position_count == _count_positions(SQUARE_INPUT_SIZE)
    return SQUARE_INPUT_SIZE if is_square else PUBLISHED_INPUT_SIZE


def _count_positions(input_size: tuple[int, int]) -> int:
    """Return the number of positions in the last feature map."""
    return math.prod(math.ceil(side / 2 ** len(_UNITS_PER_STAGE)) for side in input_size)


def initialize_sphereface_weights(
    input_size: tuple[int, int] = PUBLISHED_INPUT_SIZE,
) -> dict[str, np.ndarray]:
    """Return a random state dict, the same at each call, for training from scratch."""
    rng = np.random.default_rng(0)
    state_dict = {}

    def initialize_layer(key: str, gain: float, shape: tuple[int, ...]) -> None:
        fan_in = np.prod(shape[1:])
        state_dict[f"{key}.weight"] = rng.normal(0, gain / fan_in**0.5, shape)
        state_dict[f"{key}.bias"] = np.zeros(shape[0])

    in_channels = 3
    for stage, unit_count in enumerate(_UNITS_PER_STAGE, 1):
        out_channels = 32 * 2**stage
        gains = [_DOWNSAMPLING_GAIN, *[_HE_GAIN, _RESIDUAL_OUTPUT_GAIN] * unit_count]
        for layer_number, gain in enumerate(gains, 1):
            initialize_layer(f"conv{stage}_{layer_number}", gain, (out_channels, in_channels, 3, 3))
            state_dict[f"relu{stage}_{layer_number}.weight"] = np.full(out_channels, 0.25)
            in_channels = out_channels
    initialize_layer("fc5", _OUTPUT_LAYER_GAIN, (512, 512 * _count_positions(input_size)))
    return {key: array.astype(np.float32) for key, array in state_dict.items()}
