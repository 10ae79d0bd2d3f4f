"""The documents in a user's folder, without what tools have generated there."""

import os
from collections.abc import Iterator
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.store.text import read_text

LARGEST_DOCUMENT = 8 * 2**20
_NOT_THEIR_WORK = frozenset(
    {"node_modules", "__pycache__", "site-packages", "venv", "build", "dist", "target"}
)
_GENERATED = (".lock", "-lock.json", ".min.js", ".min.css", ".map", ".svg")


def documents(top: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = sorted(
            name for name in subfolders if name[0] != "." and name not in _NOT_THEIR_WORK
        )
        for name in sorted(names):
            is_written = name[0] != "." and not name.lower().endswith(_GENERATED)
            if is_written and os.path.isfile(path := Path(folder, name)):  # noqa: PTH113
                yield path


def document_text(path: Path, most_bytes: int = LARGEST_DOCUMENT) -> str | None:
    """Return None if it is too large, cannot be read or is not text."""
    try:
        return read_text(path) if path.stat().st_size <= most_bytes else None
    except (LocalspecError, OSError):
        return None
