"""The folder that holds everything localspec stores, downloads aside."""

import os
from pathlib import Path

import platformdirs

from localspec.errors import LocalspecError


def home() -> Path:
    if chosen := os.environ.get("LOCALSPEC_HOME"):
        return user_path(chosen)
    return platformdirs.user_data_path("localspec", appauthor=False)


def user_path(text: str) -> Path:
    """Make a path that a user typed absolute. Links stay, since shards are found by their names."""
    if not text:  # An unset variable must not mean the current folder.
        raise LocalspecError("A path is empty.", "Name a file or a folder.")
    # Unlike Path.expanduser, this leaves a name such as "~draft.gguf" alone instead of raising.
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def shown(path: Path) -> str:
    is_here = path.is_relative_to(here := Path.cwd()) and path != here
    return str(path.relative_to(here) if is_here else path)
