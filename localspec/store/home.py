"""The folder that holds everything localspec stores, downloads aside."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    if chosen := os.environ.get("LOCALSPEC_HOME"):
        return user_path(chosen)
    return platformdirs.user_data_path("localspec", appauthor=False)


def user_path(text: str) -> Path:
    """Make a path that a user typed absolute. Links stay, since shards are found by their names."""
    # Unlike Path.expanduser, this leaves a name such as "~draft.gguf" alone instead of raising.
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111
