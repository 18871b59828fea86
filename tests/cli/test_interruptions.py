"""A command that is killed, interrupted, out of space or concurrent leaves no wrong result."""

import errno
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from command_process import run_command, start_command, wait_for_exit_code

import kinbase
from kinbase.data.images.manifest import read_manifest
from kinbase.errors import FileAccessError
from kinbase.models.loading import load_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and signals")
KILL_COUNT = 4
REFERENCE_DIRECTORY = Path("reference/work")


def read_content(path):
    if path.suffix == ".npz":  # the archive's bytes include timestamps
        return {name: array.tolist() for name, array in np.load(path).items()}
    return path.read_bytes()


def read_tree(directory):
    """Return the content of every file, hidden or not, except those that record times."""
    return {
        str(path.relative_to(directory)): read_content(path)
        for path in directory.rglob("*")
        if path.is_file() and path.name != "model.json" and path.parent.name != "tensorboard"
    }


def has_finished_output(directory):
    """Return whether a later command would accept the output in `directory` as complete."""
    if manifest := read_manifest(directory / "out"):
        return manifest.is_complete
    return (directory / "out/model.json").exists() or any(directory.glob("out.*"))


@pytest.fixture
def commands(synthetic_dataset):
    raw = synthetic_dataset.raw / "val"
    val = synthetic_dataset.val
    network = ("--model", synthetic_dataset.network)
    calibrated_model = ("--model", synthetic_dataset.model_directory)
    lists = ("--faces", val, "--pairs", synthetic_dataset.pairs)
    splits = (
        "--train",
        synthetic_dataset.train,
        "--val",
        val,
        "--val-pairs",
        synthetic_dataset.pairs,
    )
    finetune = ("finetune", *splits, *network, "--resume", "-o", "out")
    return {
        "align": ("align", raw, "out", "--landmarks", raw / "landmarks.csv"),
        "embed": ("embed", val, *network, "-o", "out.npz"),
        "submit": ("submit", "--track", 1, *calibrated_model, *lists, "-o", "out.zip"),
        "finetune": (*finetune, "--set=epochs=3", "--set=batch_size=32"),
        "fast": (*finetune, "--recipe", "fast"),
        "calibrate": ("calibrate", *network, *lists, "-o", "out"),
    }


@pytest.mark.parametrize("name", ["align", "embed", "finetune", "submit"])
def test_rerun_after_kill_at_random_time_gives_complete_result(commands, name):
    process = start_command(commands[name], REFERENCE_DIRECTORY)
    start_time = time.monotonic()
    assert wait_for_exit_code(process) == 0
    duration = time.monotonic() - start_time
    expected_tree = read_tree(REFERENCE_DIRECTORY)

    rng = random.Random(0)
    kill_count = 0
    for attempt in range(10 * KILL_COUNT):
        directory = Path(str(attempt), "work")
        process = start_command(commands[name], directory)
        process.join(rng.uniform(0, duration))
        process.kill()
        kill_count += wait_for_exit_code(process) == -signal.SIGKILL
        if has_finished_output(directory):
            assert expected_tree.items() <= read_tree(directory).items()
        assert run_command(commands[name], directory) == 0
        assert read_tree(directory) == expected_tree
        if kill_count == KILL_COUNT:
            break
    assert kill_count == KILL_COUNT


@pytest.mark.parametrize(("name", "rename_count"), [("calibrate", 2), ("fast", 2), ("submit", 1)])
def test_rerun_after_kill_before_rename_gives_complete_result(commands, name, rename_count):
    assert run_command(commands[name], REFERENCE_DIRECTORY) == 0
    for max_rename_count in range(rename_count):
        directory = Path(str(max_rename_count), "work")
        assert run_command(commands[name], directory, max_rename_count) == -signal.SIGKILL
        assert not has_finished_output(directory)
        assert run_command(commands[name], directory) == 0
        assert read_tree(directory) == read_tree(REFERENCE_DIRECTORY)


def test_training_resumes_after_keyboard_interrupt(commands):
    arguments = (*commands["finetune"], "--set=epochs=12")
    directory = Path("interrupted/work")
    process = start_command(arguments, directory)
    while process.is_alive() and not (directory / "out/checkpoint.safetensors").exists():
        time.sleep(0.002)
    os.kill(process.pid, signal.SIGINT)
    assert wait_for_exit_code(process) == 1
    assert read_tree(directory).keys() - {"out/training.csv"} == {"out/checkpoint.safetensors"}

    assert run_command(arguments, directory) == 0
    assert run_command(arguments, REFERENCE_DIRECTORY) == 0
    assert read_tree(directory) == read_tree(REFERENCE_DIRECTORY)


def test_concurrent_commands_share_cache(commands):
    directories = [Path("shared", name) for name in "abc"]
    processes = [start_command(commands["embed"], directory) for directory in directories]
    assert [wait_for_exit_code(process) for process in processes] == [0, 0, 0]
    assert run_command(commands["embed"], REFERENCE_DIRECTORY) == 0
    for directory in directories:
        assert read_tree(directory) == read_tree(REFERENCE_DIRECTORY)


def test_full_disk_preserves_existing_model(cli, synthetic_dataset, commands, monkeypatch):
    shutil.copytree(synthetic_dataset.model_directory, "out")
    original_tree = read_tree(Path("out"))
    original_write_bytes = Path.write_bytes

    def write_bytes_unless_metadata(path, content):
        if content.startswith(b"{"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original_write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_bytes_unless_metadata)
    message = cli.expect_error(FileAccessError, *commands["fast"], "--force")
    assert os.strerror(errno.ENOSPC) in message
    assert read_tree(Path("out")) == original_tree
    assert load_model("out").metadata
    assert kinbase.embed(synthetic_dataset.val, model="out").embeddings.shape == (96, 64)
