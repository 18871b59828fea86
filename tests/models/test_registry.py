"""Each registry entry is pinned by hash, or explains its manual download."""

import pytest

from kinbase.errors import DownloadError
from kinbase.models.registry import REGISTRY

PINNED_NAMES = [name for name, entry in REGISTRY.items() if entry.sha256]
MANUAL_NAMES = [name for name, entry in REGISTRY.items() if not entry.sha256]


@pytest.mark.parametrize("name", REGISTRY)
def test_entry_url_uses_https(name):
    assert REGISTRY[name].url.startswith("https://")


@pytest.mark.parametrize("name", PINNED_NAMES)
def test_pinned_entry_has_sha256_and_url_of_its_file(name):
    entry = REGISTRY[name]
    assert len(bytes.fromhex(entry.sha256)) == 32
    assert entry.url.endswith((".zip", ".whl") if entry.zip_sha256 else f"/{entry.file_name}")


@pytest.mark.parametrize("name", MANUAL_NAMES)
def test_manual_entry_names_its_destination_directory(cli, name):
    assert f"models/{name}" in cli.expect_error(DownloadError, "models", "download", name)
