"""Fixtures for the tests of `kinbase.models`."""

import pytest
from helpers import load_crops


@pytest.fixture(scope="session")
def crops(synthetic_dataset):
    return load_crops(synthetic_dataset.val, 4)


@pytest.fixture
def embed_command(synthetic_dataset):
    """The arguments of `kinbase embed`, to be followed by `--model`."""
    return ("embed", synthetic_dataset.val, "-o", "output.npz")
