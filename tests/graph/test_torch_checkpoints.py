"""`torch.save` files: both formats, as training scripts write them, and damaged."""

import argparse
import io
import os
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_direction,
    build_narrow_iresnet,
    embed_crops,
    load_crops,
    randomize_batch_norm,
    to_nchw,
)

from kinbase.errors import CorruptModelError, KinbaseError, UnsupportedModelError
from kinbase.graph.formats.state_dicts import read_state_dict
from kinbase.graph.formats.torch_checkpoints import read_torch_checkpoint

both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "pre-1.6"])


def save_checkpoint(content, is_zip=True, **options):
    torch.save(content, "weights.pth", _use_new_zipfile_serialization=is_zip, **options)
    return Path("weights.pth")


def build_assorted_tensors():
    torch.manual_seed(0)
    matrix = torch.randn(6, 5)
    dtypes = (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.bool)
    return {
        "matrix": matrix,
        "transposed": matrix.T,
        "slice": matrix[2:, 1::2],
        "expanded": matrix[0].expand(3, 5),
        "channels_last": torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Parameter(torch.randn(3)),
        **{str(dtype): (10 * matrix).to(dtype) for dtype in dtypes},
    }


@pytest.fixture(scope="module")
def crops(synthetic_dataset):
    return load_crops(synthetic_dataset.val, 4)


@pytest.fixture(scope="module")
def network(crops):
    return randomize_batch_norm(build_narrow_iresnet(), to_nchw(crops, 127.5, 127.5))


def assert_loads_network(path, network):
    graph, _ = read_state_dict(path, "embedder")
    np.testing.assert_array_equal(graph.weights["fc.weight"], network.fc.weight)


@both_formats
@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_match_torch_load(is_zip, protocol):
    torch.save(build_assorted_tensors(), "reference.pth")
    expected = torch.load("reference.pth", weights_only=True)
    path = save_checkpoint(build_assorted_tensors(), is_zip, pickle_protocol=protocol)
    arrays = read_torch_checkpoint(path).read_arrays("")
    assert list(arrays) == list(expected)
    for name, tensor in expected.items():
        np.testing.assert_array_equal(arrays[name], tensor.detach().float().numpy(), strict=True)


def test_published_detector_is_read_without_pytorch(detector):
    script = (
        "import sys, pathlib\n"
        "from kinbase.graph.formats.state_dicts import read_state_dict\n"
        "read_state_dict(pathlib.Path(sys.argv[1]), 'detector')\n"
        "assert 'torch' not in sys.modules"
    )
    assert not zipfile.is_zipfile(detector)
    subprocess.run([sys.executable, "-c", script, detector], check=True)


def test_legacy_file_embeds_like_its_network(network, crops):
    path = save_checkpoint(network.state_dict(), is_zip=False)
    expected = network(torch.from_numpy(to_nchw(crops, 127.5, 127.5))).numpy()
    assert_same_direction(embed_crops(path, crops), expected)


@both_formats
@pytest.mark.parametrize(
    "key", ["state_dict", "model", "model_state_dict", "state_dict_backbone", "encoder"]
)
def test_training_checkpoint_loads(network, key, is_zip):
    optimizer = torch.optim.Adam([torch.zeros(2, requires_grad=True)])
    checkpoint = {
        key: network.state_dict(),
        "state_dict_softmax_fc": {"weight": torch.ones(3, 32)},
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(lr=0.1, output=Path("runs"), device=torch.device("cpu")),
        "best_accuracy": np.float64(0.9),
        "numpy_rng": np.random.default_rng(0),
        "history": np.arange(3),
        "torch_rng": torch.get_rng_state(),
    }
    assert_loads_network(save_checkpoint(checkpoint, is_zip), network)


def test_conventional_key_is_preferred_to_a_moving_average(network):
    average = {name: tensor * 0 for name, tensor in network.state_dict().items()}
    assert_loads_network(save_checkpoint({"ema": average, "model": network.state_dict()}), network)


def test_two_unconventional_keys_are_rejected_by_name(network):
    path = save_checkpoint({"student": network.state_dict(), "teacher": network.state_dict()})
    with pytest.raises(UnsupportedModelError, match="student, teacher"):
        read_state_dict(path, "embedder")


def test_state_dict_of_compiled_modules_loads(network):
    state = {
        f"_orig_mod.{name.replace('layer2.', 'layer2._orig_mod.')}": tensor
        for name, tensor in network.state_dict().items()
    }
    assert_loads_network(save_checkpoint({"model": state}), network)


class CreatesDirectory:
    def __reduce__(self):
        return os.mkdir, ("created",)


@both_formats
def test_pickled_code_does_not_run(network, is_zip):
    path = save_checkpoint({"model": network.state_dict(), "hook": CreatesDirectory()}, is_zip)
    assert_loads_network(path, network)
    assert not Path("created").exists()


@both_formats
def test_pickled_module_is_rejected_with_its_class(is_zip):
    with pytest.raises(UnsupportedModelError, match=r"torch\.nn\.modules\.linear\.Linear"):
        read_state_dict(save_checkpoint(torch.nn.Linear(2, 2), is_zip), "embedder")


def test_torchscript_archive_is_rejected():
    with zipfile.ZipFile("script.pt", "w") as archive:
        archive.writestr("script/data.pkl", b"")
        archive.writestr("script/constants.pkl", b"")
    with pytest.raises(UnsupportedModelError, match="TorchScript"):
        read_torch_checkpoint(Path("script.pt"))


@pytest.mark.parametrize(("offset", "stride"), [(1, 1), (0, 2), (-1, 1), (3, -1)])
def test_tensor_outside_its_storage_is_rejected(offset, stride):
    class OutOfBoundsTensor:
        def __reduce__(self):
            _, (storage, *_) = torch.ones(4).__reduce_ex__(2)
            return torch._utils._rebuild_tensor, (storage, offset, (4,), (stride,))

    path = save_checkpoint({"weight": OutOfBoundsTensor()}, is_zip=False)
    with pytest.raises(CorruptModelError, match=r"weights\.pth"):
        read_torch_checkpoint(path).read_arrays("")


@both_formats
def test_every_truncated_file_is_rejected(is_zip):
    path = save_checkpoint(build_assorted_tensors(), is_zip)
    content = path.read_bytes()
    for size in [*random.Random(0).sample(range(32, len(content)), 150), len(content) - 1]:
        path.write_bytes(content[:size])
        with pytest.raises(CorruptModelError, match=r"weights\.pth"):
            read_torch_checkpoint(path)


def mutate_bytes(content, rng):
    mutated = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        mutated[rng.randrange(len(mutated))] = rng.randrange(256)
    return bytes(mutated)


def mutate_archived_pickle(content, rng):
    """Rewrite the archive, so that its CRC does not reject the mutation first."""
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(output, "w") as target:
        for name in source.namelist():
            member = source.read(name)
            target.writestr(name, mutate_bytes(member, rng) if name.endswith(".pkl") else member)
    return output.getvalue()


@both_formats
def test_mutated_file_gives_arrays_or_a_kinbase_error(is_zip):
    path = save_checkpoint(build_assorted_tensors(), is_zip)
    content = path.read_bytes()
    mutate = mutate_archived_pickle if is_zip else mutate_bytes
    rng = random.Random(0)
    error_count = 0
    for _ in range(500):
        path.write_bytes(mutate(content, rng))
        try:
            if checkpoint := read_torch_checkpoint(path):
                for location in checkpoint.state_dicts:
                    checkpoint.read_arrays(location)
        except KinbaseError:
            error_count += 1
    assert 100 < error_count < 500
