"""Noticing that a file has changed, without reading it."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self


class Stamp(NamedTuple):
    """Any write changes a stamp, even if it keeps the size and the date. So may a move."""

    paths: tuple[Path, ...] = ()
    text: str = ""

    @classmethod
    def of(cls, paths: Iterable[Path]) -> Self:
        """Take the stamp before the files are read, so that a write in between is noticed."""
        return cls(paths := tuple(paths), " ".join(map(_state, paths)))

    @property
    def is_current(self) -> bool:
        return self == self.of(self.paths)


def _state(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return "missing"
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
