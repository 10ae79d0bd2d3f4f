"""The calibration files, which keep measurements between runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from localspec.store.files import Format, name_for
from localspec.store.home import home

_FORMAT = Format("localspec-calibration", 1)

T = TypeVar("T")


def load(subject: str, restore: Callable[[Any], T]) -> T | None:
    """Return what was saved about `subject`, or None if it has to be measured again."""
    fields = _FORMAT.read(_path(subject))
    if fields is None:
        return None
    try:
        return restore(fields["measured"])
    except (KeyError, ValueError):
        return None


def save(subject: str, measured: object) -> None:
    _FORMAT.write(_path(subject), {"subject": subject, "measured": measured})


def _path(subject: str) -> Path:
    return home() / "calibration" / f"{name_for(subject)}.json"
