"""Training on a machine that has no C++ compiler."""

import shutil

import pytest

from kinbase.errors import DependencyError


@pytest.fixture
def finetune_command(synthetic_dataset):
    return (
        *("finetune", "--model", synthetic_dataset.network, "--set=epochs=1", "--device", "cpu"),
        *("--train", synthetic_dataset.train, "--val", synthetic_dataset.val),
        *("--val-pairs", synthetic_dataset.pairs),
    )


def hide_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    assert shutil.which("g++") is None


def test_compile_requires_compiler(cli, finetune_command, monkeypatch):
    hide_compiler(monkeypatch)
    message = cli.expect_error(DependencyError, *finetune_command, "--compile", "-o", "model")
    assert "C++ compiler" in message


def test_training_without_compiler_gives_same_loss(cli, finetune_command, monkeypatch):
    expected_loss = cli.get_json(*finetune_command, "-o", "reference")["history"][-1]["loss"]
    hide_compiler(monkeypatch)
    loss = cli.get_json(*finetune_command, "-o", "model")["history"][-1]["loss"]
    assert loss == expected_loss > 0
