"""Fixtures for the tests of `kinbase.data`."""

import random
from pathlib import Path

import pytest

from kinbase.errors import KinbaseError


@pytest.fixture
def create_tree():
    """Return a function that creates files with distinct content below `faces`, and returns it."""

    def create_files(*relative_paths):
        root = Path("faces")
        for relative_path in relative_paths:
            path = root / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(relative_path)
        return root

    return create_files


@pytest.fixture
def measure_rejection_rate():
    """Return a fuzzer, which corrupts `text` at random, writes it to `path` and calls `read_file`.

    The fuzzer returns the fraction of attempts that raised a KinbaseError naming the file. Any
    other exception type propagates.
    """

    def fuzz_reader(text, path, read_file, attempt_count=200):
        rng = random.Random(0)
        replacements = [b"", b",", b"\n", b'"', b"\0", b"\xff", b"1e999"]
        rejection_count = 0
        for _ in range(attempt_count):
            content = bytearray(text.encode())
            for _ in range(rng.randint(1, 4)):
                start = rng.randrange(len(content))
                replacement = rng.choice(replacements)
                content[start : start + rng.randint(0, 6)] = replacement
            path.write_bytes(content)
            try:
                read_file(path)
            except KinbaseError as error:
                rejection_count += path.name in str(error)
        return rejection_count / attempt_count

    return fuzz_reader
