"""A model argument that is unknown, damaged or of the wrong role is rejected by name."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import build_narrow_iresnet
from safetensors.torch import save_file

from kinbase.errors import CorruptModelError, ModelNotFoundError, UnsupportedModelError
from kinbase.graph.formats.mxnet_params import serialize_params

WEIGHTS_SUFFIXES = (".onnx", ".pth", ".safetensors")


class CreatesDirectoryWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.fixture(scope="module")
def weights_files(synthetic_dataset, tmp_path_factory):
    """A complete file for each suffix."""
    directory = tmp_path_factory.mktemp("weights")
    paths = {suffix: directory / f"complete{suffix}" for suffix in WEIGHTS_SUFFIXES}
    shutil.copy(synthetic_dataset.network, paths[".onnx"])
    torch.save(build_narrow_iresnet().state_dict(), paths[".pth"])
    save_file({"weight": torch.ones(99)}, paths[".safetensors"])
    return paths


@pytest.mark.parametrize("suffix", WEIGHTS_SUFFIXES)
def test_truncated_file_is_rejected(cli, embed_command, weights_files, suffix):
    content = weights_files[suffix].read_bytes()
    path = Path(f"half{suffix}")
    path.write_bytes(content[: len(content) // 2])
    assert path.name in cli.expect_error(CorruptModelError, *embed_command, "--model", path)


@pytest.mark.parametrize("suffix", WEIGHTS_SUFFIXES)
def test_git_lfs_pointer_is_identified(cli, embed_command, suffix):
    path = Path(f"pointer{suffix}")
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    message = cli.expect_error(CorruptModelError, *embed_command, "--model", path)
    assert path.name in message
    assert "git lfs pull" in message


def test_pickle_with_code_is_rejected_without_running_it(cli, embed_command):
    torch.save({"weight": CreatesDirectoryWhenUnpickled()}, "code.pth")
    message = cli.expect_error(UnsupportedModelError, *embed_command, "--model", "code.pth")
    assert "code.pth" in message
    assert not Path("executed").exists()


def test_unknown_name_lists_registry(cli, embed_command):
    message = cli.expect_error(ModelNotFoundError, *embed_command, "--model", "arcface-r101")
    assert "arcface-r100" in message


def test_registered_detector_is_rejected_as_model(cli, embed_command):
    message = cli.expect_error(UnsupportedModelError, *embed_command, "--model", "retinaface-r50")
    assert "--detector" in message


def test_pytorch_detector_is_rejected_as_model(cli, embed_command, detector):
    message = cli.expect_error(UnsupportedModelError, *embed_command, "--model", detector)
    assert "--detector" in message


def test_mxnet_detector_is_rejected_as_model(cli, embed_command, published_models):
    shutil.copy(published_models / "retinaface-r50-symbol.json", "R50-symbol.json")
    Path("R50-0000.params").write_bytes(serialize_params({}))
    message = cli.expect_error(UnsupportedModelError, *embed_command, "--model", "R50")
    assert "--detector" in message


@pytest.mark.parametrize("name_or_suffix", ["sface", ".pth", ".onnx"])
def test_embedder_is_rejected_as_detector(cli, synthetic_dataset, weights_files, name_or_suffix):
    embedder = weights_files.get(name_or_suffix, name_or_suffix)
    command = ("align", synthetic_dataset.raw, "aligned", "--detector", embedder)
    assert "--model" in cli.expect_error(UnsupportedModelError, *command)
