"""Interrupting and resuming a run."""

import itertools
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import kinbase
from kinbase.errors import CheckpointError, DivergenceError, ModelError, OutputConflictError
from kinbase.training import trainer
from kinbase.training.steps.torch_step import TorchStep


@contextmanager
def replace_training_step(step_number, replacement):
    """Call `replacement` in place of the training step with this number, counted from 1."""
    original_train_batch = TorchStep.train_batch
    step_numbers = itertools.count(1)

    def train_batch(*arguments):
        if next(step_numbers) == step_number:
            return replacement()
        return original_train_batch(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TorchStep, "train_batch", train_batch)
        yield


def raise_interrupt():
    raise KeyboardInterrupt


def get_losses(result):
    return [record["loss"] for record in result["history"]]


@pytest.fixture(scope="module")
def interrupted_run(finetune, short_paper_overrides, module_directory):
    """The directory of a run that completed four of its nine steps. Read only."""
    directory = module_directory / "interrupted"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
        with replace_training_step(5, raise_interrupt), pytest.raises(KeyboardInterrupt):
            finetune(directory, short_paper_overrides, device="cpu")
    return directory


@pytest.fixture(scope="module")
def diverged_run(finetune, short_paper_overrides, module_directory):
    """The directory of a run whose fifth loss was NaN. Read only."""
    directory = module_directory / "diverged"
    nan_step = replace_training_step(5, lambda: float("nan"))
    with nan_step, pytest.raises(DivergenceError, match="step 5"):
        finetune(directory, short_paper_overrides)
    return directory


def test_unfinished_run_requires_resume(cli, finetune_command, interrupted_run):
    message = cli.expect_error(OutputConflictError, *finetune_command, "-o", interrupted_run)
    assert "--resume" in message


def test_unfinished_run_is_not_a_model(interrupted_run):
    with pytest.raises(ModelError, match="unfinished"):
        kinbase.export(interrupted_run, output="model.onnx")


def test_resume_rejects_changed_recipe(finetune, short_paper_overrides, interrupted_run):
    with pytest.raises(CheckpointError, match="recipe changed"):
        finetune(interrupted_run, short_paper_overrides | {"epochs": 4}, resume=True)


def test_resume_rejects_changed_training_image(
    synthetic_dataset, finetune, short_paper_overrides, diverged_run
):
    training_root = shutil.copytree(synthetic_dataset.train, Path("train"))
    first_image, second_image = sorted(training_root.rglob("*.jpg"))[:2]
    shutil.copy(first_image, second_image)
    with pytest.raises(CheckpointError, match="training data changed"):
        finetune(diverged_run, short_paper_overrides, train=training_root, resume=True)


def test_diverged_run_resumes_from_last_checkpoint(
    cli, finetune_command, short_paper_overrides, diverged_run
):
    shutil.copytree(diverged_run, "run")
    flags = [f"--set={key}={value}" for key, value in short_paper_overrides.items()]
    assert "Kept epoch" in cli.get_stdout(*finetune_command, *flags, "-o", "run", "--resume")


def test_resumed_run_equals_uninterrupted_run(finetune, short_paper_overrides, interrupted_run):
    expected = finetune("uninterrupted", short_paper_overrides, device="cpu")
    shutil.copytree(interrupted_run, "resumed")
    # Five steps remain, and resuming the finished run must add none.
    with replace_training_step(6, lambda: pytest.fail("A completed step was repeated.")):
        for _ in range(2):
            resumed = finetune("resumed", short_paper_overrides, device="cpu", resume=True)
            assert get_losses(resumed) == get_losses(expected)
    expected_network = Path("uninterrupted/network.onnx").read_bytes()
    assert Path("resumed/network.onnx").read_bytes() == expected_network
