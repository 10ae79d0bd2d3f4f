"""The record of which heads were trained here, and for which file."""

import os
from pathlib import Path

import msgspec

from localspec.errors import LocalspecError
from localspec.models.header import read_header
from localspec.store.files import Format, name_for
from localspec.store.home import home

_FORMAT = Format("localspec-trained-head", 1)


class TrainedHead(msgspec.Struct, frozen=True):
    path: str
    fingerprint: str
    target: str
    """A MODEL argument."""
    target_fingerprint: str
    leads: bool = False
    """Whether it was measured to be faster than what `auto` used until then."""


def register(head: TrainedHead) -> None:
    name = name_for(os.fsencode(os.path.realpath(head.path)))
    _FORMAT.write(home() / "trained" / f"{name}.json", msgspec.structs.asdict(head))


def trained_heads(target: str, fingerprint: str | None) -> list[TrainedHead]:
    """Newest first, and without those whose file is gone or has been replaced.

    The target is known by its fingerprint, wherever it has moved, or else by its name.
    """
    heads = []
    for path in (home() / "trained").glob("*.json"):
        try:
            head = msgspec.convert(_FORMAT.read(path), TrainedHead)
            suits = head.target_fingerprint == fingerprint if fingerprint else head.target == target
            if suits and read_header(Path(head.path)).fingerprint == head.fingerprint:
                heads.append((path.stat().st_mtime_ns, head))
        except (msgspec.ValidationError, LocalspecError):
            continue
    return [head for _, head in sorted(heads, key=lambda pair: -pair[0])]
