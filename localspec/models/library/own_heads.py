"""The heads that were made on this machine: by training, or by converting a folder."""

import datetime
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from localspec.errors import LocalspecError
from localspec.models.gguf.digest import digest_of
from localspec.models.gguf.header import read_header
from localspec.models.gguf.local import LocalModel, open_model
from localspec.reporting import Reporter
from localspec.store.files import Format, name_for
from localspec.store.home import home

_FORMAT = Format("localspec-trained-head", 1)
_SOURCE = Format("localspec-converted-head", 1)


class TrainedHead(msgspec.Struct, frozen=True):
    path: str
    fingerprint: str
    target: str
    target_fingerprint: str
    leads: bool = False
    """The head was measured to be faster than what `auto` used until then."""
    trails: bool = False
    """The head was measured, and was not faster."""
    date: str = ""
    speedup: float | None = None
    """This compares the head, with lookup, to the best speed without it."""
    outcome: str | None = None
    digest: str = ""
    target_digest: str = ""
    """An earlier release stored neither, so its heads go by the fingerprints alone."""

    @property
    def result(self) -> str:
        if self.speedup is None:  # The first release stored no figure.
            return "paid" if self.leads else "did not lead" if self.trails else "no result"
        return f"{self.speedup:.2f}× ({self.outcome})"


class OwnHead(NamedTuple):
    path: Path
    origin: Literal["trained", "converted"]
    source: str | None
    """This is the target that it was trained for, or the folder that it came from if known."""
    size: int
    record: Path
    trained: TrainedHead | None = None

    @property
    def date(self) -> str:
        written = datetime.date.fromtimestamp(self.path.stat().st_mtime).isoformat()
        return (self.trained and self.trained.date) or written


def register(head: TrainedHead) -> None:
    name = name_for(os.fsencode(os.path.realpath(head.path)))
    _FORMAT.write(home() / "trained" / f"{name}.json", msgspec.structs.asdict(head))


def trained_heads(target: LocalModel | str, reporter: Reporter) -> list[TrainedHead]:
    """List the newest first, without those whose file is gone or has been replaced.

    The target is known by its weights, wherever it has moved, or else by its name.
    """

    def suits(head: TrainedHead) -> bool:
        if isinstance(target, str):
            return head.target == target
        if head.target_fingerprint != target.header.fingerprint:
            return False
        return not head.target_digest or head.target_digest == digest_of(target, reporter)

    return [head for _, head in _trained(suits)]


def converted_path(folder: Path, files: Sequence[Path]) -> Path:
    """The name follows the folder and the state of its files, so a change gives another file."""
    state = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return home() / "heads" / f"{_digest(os.path.realpath(folder))}-{_digest(state)}.gguf"


def register_converted(path: Path, folder: str) -> None:
    """Note where a head came from, and delete what was made from that folder before."""
    _SOURCE.write(path.with_suffix(".json"), {"folder": folder})
    remove_heads([head for head in find_own_heads(Path(folder)) if head.path != path])


def own_heads() -> list[OwnHead]:
    heads = [
        OwnHead(path := Path(head.path), "trained", head.target, path.stat().st_size, record, head)
        for record, head in _trained()
    ]
    for path in sorted((home() / "heads").glob("*.gguf")):
        source = _SOURCE.read(record := path.with_suffix(".json")) or {}
        heads.append(OwnHead(path, "converted", source.get("folder"), path.stat().st_size, record))
    return heads


def find_own_heads(path: Path) -> list[OwnHead]:
    """Return the head that is this file, or those that were converted from this folder."""
    real = os.path.realpath(path)
    return [
        head
        for head in own_heads()
        if os.path.realpath(head.path) == real
        or (head.origin == "converted" and head.path.name.startswith(_digest(real)))
    ]


def remove_heads(heads: Sequence[OwnHead]) -> int:
    """Return the bytes that this freed."""
    for head in heads:
        head.path.unlink(missing_ok=True)
        head.record.unlink(missing_ok=True)
    return sum(head.size for head in heads)


def _trained(
    wanted: Callable[[TrainedHead], bool] = lambda head: True,
) -> list[tuple[Path, TrainedHead]]:
    records = []
    for path in (home() / "trained").glob("*.json"):
        with suppress(msgspec.ValidationError, LocalspecError):
            head = msgspec.convert(_FORMAT.read(path), TrainedHead)
            if wanted(head) and _is_as_trained(head):
                records.append((path, head))
    return sorted(records, key=lambda record: -record[0].stat().st_mtime_ns)


def _is_as_trained(head: TrainedHead) -> bool:
    if head.digest:
        return digest_of(open_model(Path(head.path), as_draft=True), Reporter()) == head.digest
    return read_header(Path(head.path)).fingerprint == head.fingerprint


def _digest(subject: object) -> str:
    return name_for(ascii(subject), 12)
