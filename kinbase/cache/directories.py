"""The locations of downloaded models and cached data."""

import os
from pathlib import Path

_OWNER_ONLY_MODE = 0o700


def get_home_directory() -> Path:
    """Return KINBASE_HOME, the root of all downloads and caches. It may not exist yet."""
    return Path(os.environ.get("KINBASE_HOME") or "~/.cache/kinbase").expanduser()


def get_cache_directory() -> Path:
    """Return the directory for data derived from images. It may not exist yet.

    Embeddings are biometric data, so it must be created with `create_private_directory`.
    """
    return get_home_directory() / "cache"


def create_private_directory(directory: Path) -> None:
    """Create `directory` if it is missing, and deny other users access to it."""
    directory.mkdir(_OWNER_ONLY_MODE, parents=True, exist_ok=True)
    directory.chmod(_OWNER_ONLY_MODE)
