"""A model that the command line names as `module:function`."""

import sys
from pathlib import Path

import pytest

from kinbase.errors import PluginError, UnsupportedModelError

MODULE_SOURCE = """
from torch import nn

def build_network():
    return nn.Sequential(nn.Conv2d(3, 2, 16, 16), nn.Flatten())

def get_integer():
    return 3
"""


@pytest.fixture
def embed_command(synthetic_dataset):
    Path("user_network.py").write_text(MODULE_SOURCE)
    yield ("embed", synthetic_dataset.val, "-o", "e.npz", "--input-scaling", "rgb,127.5,127.5")
    sys.modules.pop("user_network", None)


def test_function_in_working_directory_builds_model(cli, embed_command):
    assert cli.get_json(*embed_command, "--model", "user_network:build_network")["size"] == 98


@pytest.mark.parametrize(
    ("import_path", "error_class", "cause"),
    [
        ("user_network:get_integer", UnsupportedModelError, "torch.nn.Module"),
        ("user_network:absent", PluginError, "no attribute 'absent'"),
        ("absent_module:build_network", PluginError, "No module named"),
    ],
)
def test_invalid_import_path_is_rejected(cli, embed_command, import_path, error_class, cause):
    message = cli.expect_error(error_class, *embed_command, "--model", import_path)
    assert import_path in message
    assert cause in message
