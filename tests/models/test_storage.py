"""Integrity and format checks of a model directory."""

import json
import shutil
from pathlib import Path

import pytest

from kinbase.errors import ChecksumError, CorruptModelError, NewerFormatError
from kinbase.models.storage import FORMAT_VERSION, read_metadata


@pytest.fixture
def model_directory(synthetic_dataset):
    return shutil.copytree(synthetic_dataset.model_directory, Path("copied-model"))


def test_newest_format_is_written(model_directory):
    assert json.loads((model_directory / "model.json").read_text())["format"] == FORMAT_VERSION


def test_modified_network_is_rejected(cli, model_directory, embed_command):
    with (model_directory / "network.onnx").open("ab") as file:
        file.write(b"\0")
    message = cli.expect_error(ChecksumError, *embed_command, "--model", model_directory)
    assert "network.onnx" in message


def test_newer_format_is_rejected(cli, model_directory, embed_command):
    (model_directory / "model.json").write_text(json.dumps({"format": 99}))
    message = cli.expect_error(NewerFormatError, *embed_command, "--model", model_directory)
    assert str(model_directory) in message


@pytest.mark.parametrize("content", ["{", "[]", '{"format": 4, "preprocessing": {}}'])
def test_malformed_metadata_is_rejected(model_directory, content):
    (model_directory / "model.json").write_text(content)
    with pytest.raises(CorruptModelError, match=r"model\.json"):
        read_metadata(model_directory)
