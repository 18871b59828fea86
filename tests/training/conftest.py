"""Short training runs on the synthetic families."""

import shutil
from contextlib import contextmanager

import pytest

import kinbase
from kinbase.training.checkpoint import Checkpoint


@pytest.fixture(scope="session")
def finetune(synthetic_dataset):
    """Return `kinbase.finetune`, with the synthetic data and the small network as defaults."""
    defaults = {
        "train": synthetic_dataset.train,
        "val": synthetic_dataset.val,
        "val_pairs": synthetic_dataset.pairs,
        "model": synthetic_dataset.network,
    }

    def run_finetune(output, overrides=None, **options):
        return kinbase.finetune(output=output, overrides=overrides, **defaults | options)

    return run_finetune


@pytest.fixture(scope="session")
def finetune_command(synthetic_dataset):
    """The same defaults as command-line arguments."""
    return (
        "finetune",
        *("--train", synthetic_dataset.train),
        *("--val", synthetic_dataset.val),
        *("--val-pairs", synthetic_dataset.pairs),
        *("--model", synthetic_dataset.network),
    )


@pytest.fixture(scope="session")
def short_paper_overrides():
    """Shortens the recipe `paper` to three epochs of three steps."""
    return {
        "epochs": 3,
        "batch_size": 32,
        "optimizer.rate": 1e-2,
        "schedule.warmup_steps": 2,
        "schedule.cooldown_steps": 2,
    }


@pytest.fixture(scope="session")
def short_best_overrides():
    """Fits the schedule of the recipe `best` to six short epochs."""
    return {"epochs": 6, "schedule.warmup_steps": 1, "schedule.cooldown_steps": 4}


@pytest.fixture(scope="module")
def module_directory(tmp_path_factory):
    """A directory for a module's shared runs, which also use it for their cache."""
    directory = tmp_path_factory.mktemp("shared_runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KINBASE_HOME", str(directory / "kinbase-home"))
        yield directory


@pytest.fixture(scope="session")
def snapshot_run():
    """Return a context manager that copies a run's directory when it saves the given step."""

    @contextmanager
    def copy_directory_at_step(step, snapshot_directory):
        original_save = Checkpoint.save

        def save_and_copy(checkpoint, directory):
            original_save(checkpoint, directory)
            if checkpoint.progress.step == step:
                shutil.copytree(directory, snapshot_directory)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Checkpoint, "save", save_and_copy)
            yield

    return copy_directory_at_step
