"""MTCNN's stages as PyTorch functions, with seeded or constant weights."""

import torch
from torch.nn import functional as F

# For each stage: its convolutions as (channels, kernel size, pooling size), and its dense layer.
_STAGES = {
    "pnet": ([(10, 3, 2), (16, 3, 0), (32, 3, 0)], None),
    "rnet": ([(28, 3, 3), (48, 3, 3), (64, 2, 0)], 128),
    "onet": ([(32, 3, 3), (64, 3, 3), (64, 3, 2), (128, 2, 0)], 256),
}
_HEADS = {
    "pnet": {"conv4_1": 2, "conv4_2": 4},
    "rnet": {"dense5_1": 2, "dense5_2": 4},
    "onet": {"dense6_1": 2, "dense6_2": 4, "dense6_3": 10},
}


def create_stage_weights(stage):
    """Return a seeded state dict with the published keys and shapes."""
    generator = torch.Generator().manual_seed(0)
    state = {}

    def add_layer(key, *shape, prelu_number=None):
        weight = torch.randn(shape, generator=generator)
        state[f"{key}.weight"] = weight / weight[0].numel() ** 0.5
        state[f"{key}.bias"] = torch.randn(shape[0], generator=generator) / 10
        if prelu_number:
            state[f"prelu{prelu_number}.weight"] = torch.rand(shape[0], generator=generator)

    convolutions, dense_size = _STAGES[stage]
    width = 3
    for number, (channel_count, size, _) in enumerate(convolutions, 1):
        add_layer(f"conv{number}", channel_count, width, size, size, prelu_number=number)
        width = channel_count
    if dense_size:
        add_layer(f"dense{number + 1}", dense_size, 9 * width, prelu_number=number + 1)
    for key, size in _HEADS[stage].items():
        add_layer(key, size, *([dense_size] if dense_size else [width, 1, 1]))
    return state


def run_stage(stage, state, pixels):
    """Return the probabilities and the offsets for float `pixels` of shape (N, H, W, 3)."""

    def apply_layer(key, inputs):
        function = F.conv2d if key.startswith("conv") else F.linear
        return function(inputs, state[f"{key}.weight"], state[f"{key}.bias"])

    convolutions, dense_size = _STAGES[stage]
    features = (torch.from_numpy(pixels).permute(0, 3, 1, 2) - 127.5) / 128
    for number, (_, _, pool_size) in enumerate(convolutions, 1):
        features = F.prelu(apply_layer(f"conv{number}", features), state[f"prelu{number}.weight"])
        if pool_size:
            features = F.max_pool2d(features, pool_size, 2, ceil_mode=True)
    if dense_size:
        features = apply_layer(f"dense{number + 1}", features.transpose(1, 3).flatten(1))
        features = F.prelu(features, state[f"prelu{number + 1}.weight"])
    logits, *offsets = (apply_layer(key, features) for key in _HEADS[stage])
    return [output.numpy() for output in (logits.softmax(1), *offsets)]


def write_constant_mtcnn(directory, **biases):
    """Write weights whose outputs are constant: `biases` by layer, or else a face and no offset."""
    directory.mkdir()
    for stage, heads in _HEADS.items():
        state = create_stage_weights(stage)
        for key, size in heads.items():
            default = [0, 3] if size == 2 else [0] * size
            state[f"{key}.weight"].zero_()
            state[f"{key}.bias"] = torch.tensor(biases.get(key, default), dtype=torch.float32)
        torch.save(state, directory / f"{stage}.pt")
    return directory
