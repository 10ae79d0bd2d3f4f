"""Where a run keeps its work, so that it can go on.

One folder holds the features for a target, its data and its settings. In it is a folder for each
head that learns from them, with a record of that head's run.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import msgspec
from filelock import FileLock, Timeout

from localspec.errors import LocalspecError
from localspec.store.files import Format, private_folder
from localspec.store.home import home

_CLOCK = Format("localspec-training-clock", 1, private=True)
_RUN = Format("localspec-training-run", 1, private=True)


class RunRecord(msgspec.Struct, frozen=True):
    """This is a run's `run.json`. Sources go by their ids here."""

    target: str
    out: str
    settings: dict[str, str]
    """This has a digest of each thing, besides the data, that the run depends on."""
    paths: list[str]
    files: dict[str, list[int]]
    unanswered: set[int] = set()
    """These came with a change of the data, and generation has not ended since."""
    learned: set[int] = set()
    replaces: bool = False
    """The head at `out` is from a checkpoint that this run has given up."""

    @property
    def sources(self) -> set[int]:
        return {source for sources in self.files.values() for source in sources}

    def differences(self, other: "RunRecord") -> list[str]:
        names = self.settings | other.settings
        return [name for name in names if self.settings.get(name) != other.settings.get(name)]


def training_folder() -> Path:
    return home() / "training"


class Workspace:
    def __init__(self, features: str, head: str) -> None:
        self.features = training_folder() / features
        self.head = self.features / head
        self.start, self.checkpoint = self.head / "start.gguf", self.head / "checkpoint.pt"

    @contextmanager
    def locked(self) -> Iterator[Self]:
        path = home() / "locks" / f"training-{self.features.name}.lock"
        try:
            lock = FileLock(path).acquire(blocking=False)
        except Timeout:
            raise LocalspecError(
                "Another localspec is training on this model and data.", "Wait for it, or stop it."
            ) from None
        with lock:
            private_folder(self.features.parent)
            for scratch in self.head.glob(".*.tmp"):  # of a run that was killed
                scratch.unlink()
            try:
                yield self
            finally:
                if self.size == folder_size(self.head) and not self.checkpoint.exists():
                    self.remove()

    def is_newer_than(self, files: Sequence[Path]) -> bool:
        """Say whether all of the work was written after these files last changed."""
        changed = max(max(it.st_mtime, it.st_ctime) for it in map(Path.stat, files))
        return all(_modified(path) >= changed for path in self.features.rglob("*"))

    def note_run(self, run: RunRecord) -> None:
        _RUN.write(self.head / "run.json", msgspec.to_builtins(run))

    @property
    def trained_seconds(self) -> float:
        seconds = (_CLOCK.read(self.head / "clock.json") or {}).get("seconds")
        return seconds if isinstance(seconds, float) and self.checkpoint.exists() else 0.0

    def note_trained(self, seconds: float) -> None:
        _CLOCK.write(self.head / "clock.json", {"seconds": seconds})

    def forget_head(self) -> None:
        for path in (self.checkpoint, self.start):
            path.unlink(missing_ok=True)

    @property
    def size(self) -> int:
        return folder_size(self.features)

    def remove(self) -> None:
        """The features stay if another head's run may go on with them."""
        shutil.rmtree(self.head, ignore_errors=True)
        if not any(self.features.glob(f"*/{self.checkpoint.name}")):
            shutil.rmtree(self.features, ignore_errors=True)


def stored_runs() -> dict[Workspace, RunRecord]:
    """Read every record that is whole, the latest first."""
    runs = {}
    for path in sorted(training_folder().glob("*/*/run.json"), key=_modified, reverse=True):
        workspace = Workspace(path.parent.parent.name, path.parent.name)
        with suppress(msgspec.ValidationError):
            runs[workspace] = msgspec.convert(_RUN.read(path), RunRecord)
    return runs


def _modified(path: Path) -> float:
    with suppress(OSError):  # Another run may just have ended.
        return path.stat().st_mtime
    return 0.0


def folder_size(top: Path) -> int:
    files = (Path(folder, name) for folder, _, names in os.walk(top) for name in names)
    return sum(file.stat().st_size for file in files if file.exists())
