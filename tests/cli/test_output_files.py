"""An output replaces nothing that it should not, and reaches the disk."""

import os
import shutil
from pathlib import Path

import pytest

from kinbase.errors import OutputConflictError, OutputLockedError
from kinbase.io.locks import lock_output_directory


@pytest.fixture
def model_commands(synthetic_dataset):
    """The commands that write the model directory `model`, by name."""
    val = synthetic_dataset.val
    options = ("--model", synthetic_dataset.network, "-o", "model", "--force")
    return {
        "finetune": ("finetune", "--train", synthetic_dataset.train, "--val", val, *options),
        "calibrate": ("calibrate", "--faces", val, "--pairs", synthetic_dataset.pairs, *options),
    }


@pytest.mark.parametrize("flag", ["--scores", "--report"])
@pytest.mark.parametrize("pattern", ["*.jpg", "mid.csv", "manifest.jsonl"])
def test_output_cannot_replace_dataset_file(cli, synthetic_dataset, flag, pattern):
    faces = shutil.copytree(synthetic_dataset.val, Path("faces"))
    target = next(faces.rglob(pattern))
    original_content = target.read_bytes()
    message = cli.expect_error(
        OutputConflictError,
        *("evaluate", "--track", 1, "--model", synthetic_dataset.model_directory),
        *("--faces", faces, "--pairs", synthetic_dataset.pairs, flag, target),
    )
    assert str(target) in message
    assert target.read_bytes() == original_content


@pytest.mark.parametrize("name", ["finetune", "calibrate"])
def test_locked_model_directory_is_rejected(cli, model_commands, name):
    with lock_output_directory(Path("model")):
        assert "model" in cli.expect_error(OutputLockedError, *model_commands[name])


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX inodes")
def test_model_directory_is_flushed_to_disk(cli, model_commands, monkeypatch):
    flushed_inodes = set()
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: flushed_inodes.add(os.fstat(descriptor).st_ino)
    )
    cli.get_json(*model_commands["calibrate"])
    paths = [Path("model"), *Path("model").iterdir()]
    assert {path.stat().st_ino for path in paths} <= flushed_inodes
