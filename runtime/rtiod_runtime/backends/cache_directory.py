"""Directories in the user's cache, for files that are valid only on this machine."""

import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

_MAX_FILES = 24


def open_cache_directory(name: str) -> Path | None:
    """Return the directory, pruned to its newest files; None if it is not writable, which only costs time."""
    directory = user_cache_path("rtiod") / name
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        for path in sorted(directory.iterdir(), key=lambda path: path.stat().st_mtime)[:-_MAX_FILES]:
            path.unlink()
    return directory if os.access(directory, os.W_OK) else None
