"""The log of a run with AdamW and a cosine schedule."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import read_csv

from kinbase.training import trainer
from kinbase.training.optim.schedule import compute_learning_rate

OVERRIDES = {
    "epochs": 2,
    "batch_size": 32,
    "optimizer.name": "adamw",
    "schedule.cosine": True,
    "schedule.warmup_steps": 0,
    "schedule.cooldown_steps": 0,
    "fall_back": False,
}


@pytest.fixture(scope="module")
def logged_run(finetune, module_directory):
    """Two epochs of three steps. Row N of `rows` is step N, and row 0 precedes training."""
    directory = module_directory / "run"
    history = finetune(directory, OVERRIDES)["history"]
    rows = read_csv(directory / "training.csv")
    return SimpleNamespace(directory=directory, history=history, rows=rows)


def test_log_has_one_row_for_each_step(logged_run):
    assert [row["epoch"] for row in logged_run.rows[1:]] == list("111222")


def test_logged_learning_rates_follow_pytorch_cosine_schedule(logged_run):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    for row in logged_run.rows[1:]:
        assert float(row["rate"]) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_logged_aucs_equal_history(logged_run):
    aucs = [float(logged_run.rows[step]["validation_auc"]) for step in (0, 3, 6)]
    assert aucs == [record["auc"] for record in logged_run.history]


def test_logged_losses_average_to_epoch_loss(logged_run):
    losses = [float(row["loss"]) for row in logged_run.rows[1:4]]
    assert np.mean(losses) == pytest.approx(logged_run.history[1]["loss"])


def test_resumed_run_has_same_log_and_network(finetune, logged_run, monkeypatch):
    def interrupt_at_step_4(recipe, step, *arguments):
        if step == 4:
            raise KeyboardInterrupt
        return compute_learning_rate(recipe, step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "compute_learning_rate", interrupt_at_step_4)
        finetune("resumed", OVERRIDES)
    finetune("resumed", OVERRIDES, resume=True)
    for name in ("training.csv", "network.onnx"):
        assert Path("resumed", name).read_bytes() == (logged_run.directory / name).read_bytes()


def test_tensorboard_events_equal_csv_rows(logged_run):
    module = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    accumulator = module.EventAccumulator(str(logged_run.directory / "tensorboard"))
    events = accumulator.Reload().Scalars("loss")
    rows = logged_run.rows[1:]
    assert [event.step for event in events] == [int(row["step"]) for row in rows]
    assert [event.value for event in events] == pytest.approx([float(row["loss"]) for row in rows])
