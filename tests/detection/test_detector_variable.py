"""KINBASE_DETECTOR sets the default detector."""

import pytest

from kinbase.errors import ModelNotFoundError


@pytest.fixture(autouse=True)
def missing_default_detector(isolated_environment, monkeypatch):
    monkeypatch.setenv("KINBASE_DETECTOR", "missing.pth")


def test_align_uses_detector_from_environment(cli, synthetic_dataset):
    command = ("align", synthetic_dataset.raw / "val", "aligned")
    assert "missing.pth" in cli.expect_error(ModelNotFoundError, *command)


def test_embed_uses_detector_from_environment(cli, synthetic_dataset):
    command = ("embed", synthetic_dataset.val, "--model", synthetic_dataset.network, "-o", "e.npz")
    assert "missing.pth" in cli.expect_error(ModelNotFoundError, *command)
