"""Commands that run no network import no slow library."""

import subprocess
import sys

import pytest

SLOW_MODULES = {"torch", "openvino", "onnx", "cv2", "matplotlib"}


def list_imported_modules(*arguments):
    """Run a command in a new process, and return the names of the modules that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "kinbase", *map(str, arguments)]
    completed_process = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in completed_process.stderr.splitlines()}
    assert "click" in modules  # otherwise the import log was not parsed
    return modules


@pytest.fixture
def cached_submit_command(cli, synthetic_dataset):
    """A `submit` command that has run once, so that its embeddings are cached."""
    model = ("--model", synthetic_dataset.model_directory, "--faces", synthetic_dataset.val)
    command = ("submit", "--track", 1, "--pairs", synthetic_dataset.pairs, *model)
    cli.get_json(*command)
    return command


def test_help_imports_no_slow_module():
    assert not list_imported_modules("--help") & SLOW_MODULES


def test_pairs_imports_no_slow_module(synthetic_dataset):
    modules = list_imported_modules("pairs", synthetic_dataset.val, "-o", "pairs.csv")
    assert not modules & SLOW_MODULES


def test_cached_submit_imports_no_slow_module(cached_submit_command):
    assert not list_imported_modules(*cached_submit_command) & SLOW_MODULES


@pytest.mark.usefixtures("cached_submit_command")
def test_score_imports_neither_slow_module_nor_pydantic(synthetic_dataset):
    track = ("--track", 1, "--pairs", synthetic_dataset.pairs)
    modules = list_imported_modules("score", "submissions/track1.zip", *track)
    assert not modules & {*SLOW_MODULES, "pydantic"}
