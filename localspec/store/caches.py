"""Where KV caches lie on disk, and how much they take."""

import os
from contextlib import suppress
from pathlib import Path

from localspec.store.home import home

UNKNOWN_SENDER = "?"
"""A cache salt that begins so will never come again, so nothing is stored for it."""


def prompt_cache_folder() -> Path:
    return home() / "prompt-cache"


def chat_caches_folder() -> Path:
    return home() / "chat-caches"


def cache_files(folder: Path) -> list[tuple[Path, os.stat_result]]:
    """Another process may delete any of them meanwhile."""
    files = []
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                files.append((path, path.stat()))
    return files
