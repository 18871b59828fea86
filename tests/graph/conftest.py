import pytest


@pytest.fixture(autouse=True)
def reset_verified_models(monkeypatch):
    """Verify each test's models, even if an earlier test of this process had identical ones."""
    monkeypatch.setattr("kinbase.graph.verification._verified_keys", set())
