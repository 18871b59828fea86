"""The advice on running out of memory depends on what was running."""

from kinbase.backends.openvino_runner import OpenVinoRunner
from kinbase.data.rows import PackedRows


def raise_memory_error(*arguments, **options):
    raise MemoryError


def test_long_list_gets_no_advice_on_batch_size(cli, synthetic_dataset, monkeypatch):
    monkeypatch.setattr(PackedRows, "from_rows", raise_memory_error)
    command = ("score", "scores.csv", "--track", 1, "--pairs", synthetic_dataset.pairs)
    message = cli.expect_error(MemoryError, *command)
    assert "split" in message
    assert "--batch-size" not in message


def test_network_gets_advice_on_batch_size(cli, synthetic_dataset, monkeypatch):
    monkeypatch.setattr(OpenVinoRunner, "__call__", raise_memory_error)
    command = ("embed", synthetic_dataset.val, "-o", "e.npz", "--model", synthetic_dataset.network)
    assert "--batch-size" in cli.expect_error(MemoryError, *command, "--engine", "openvino")
