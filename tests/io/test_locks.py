"""The lock on an output directory."""

import errno
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from kinbase.errors import OutputConflictError, OutputLockedError
from kinbase.io.locks import lock_output_directory

OUTPUT_DIRECTORY = Path("output")
EXIT_WHILE_HOLDING_MARKER = """
import filelock, os, sys
with filelock.SoftFileLock(sys.argv[1]):
    os._exit(0)
"""


@pytest.fixture(params=[errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS])
def without_flock(request, monkeypatch):
    """A file system on which `flock` fails, as on some network shares."""
    flock = Mock(side_effect=OSError(request.param, os.strerror(request.param)))
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)


def test_lock_excludes_second_writer_without_flock(without_flock):
    with lock_output_directory(OUTPUT_DIRECTORY), pytest.raises(OutputLockedError, match="output"):
        lock_output_directory(OUTPUT_DIRECTORY).__enter__()
    assert not OUTPUT_DIRECTORY.exists()


def test_lock_of_dead_process_is_broken_without_flock(without_flock):
    OUTPUT_DIRECTORY.mkdir()
    marker_path = OUTPUT_DIRECTORY / ".kinbase-lock.pid"
    subprocess.run([sys.executable, "-c", EXIT_WHILE_HOLDING_MARKER, marker_path], check=True)
    assert list(OUTPUT_DIRECTORY.iterdir()) == [marker_path]
    with lock_output_directory(OUTPUT_DIRECTORY):
        pass
    assert list(OUTPUT_DIRECTORY.iterdir()) == []


def test_file_is_rejected_as_output_directory():
    OUTPUT_DIRECTORY.touch()
    with pytest.raises(OutputConflictError, match="output"):
        lock_output_directory(OUTPUT_DIRECTORY).__enter__()
