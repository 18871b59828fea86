"""A write that fails halfway."""

import errno
from pathlib import Path

from kinbase.errors import FileAccessError


def test_full_disk_leaves_previous_file_intact(cli, synthetic_dataset, monkeypatch):
    def write_partially(path, content):
        path.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("output.csv").write_text("previous")
    monkeypatch.setattr(Path, "write_bytes", write_partially)
    message = cli.expect_error(FileAccessError, "pairs", synthetic_dataset.val, "-o", "output.csv")
    assert "output.csv" in message
    assert "No space left on device" in message
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"output.csv": "previous"}
