"""Where a run keeps its work, so that the same command finds it again.

One folder holds the features for a target, its data and its settings. In it is a folder for each
head that learns from them.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from localspec.errors import LocalspecError
from localspec.store.files import Format, name_for, private_folder
from localspec.store.home import home

_VERSION = 1  # of the features' records. Another version gets another folder.
_CLOCK = Format("localspec-training-clock", 1, private=True)


class Workspace:
    def __init__(self, of_features: object, of_head: object) -> None:
        """Each argument holds all that its part depends on."""
        self.features = home() / "training" / name_for(ascii((_VERSION, of_features)), 16)
        self._own = self.features / name_for(ascii(of_head), 16)
        self.start, self.checkpoint = self._own / "start.gguf", self._own / "checkpoint.pt"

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
            for scratch in self._own.glob(".*.tmp"):  # of a run that was killed
                scratch.unlink()
            try:
                yield self
            finally:
                if not self.size:
                    self.remove()

    @property
    def trained_seconds(self) -> float:
        seconds = (_CLOCK.read(self._own / "clock.json") or {}).get("seconds")
        return seconds if isinstance(seconds, float) and self.checkpoint.exists() else 0.0

    def note_trained(self, seconds: float) -> None:
        _CLOCK.write(self._own / "clock.json", {"seconds": seconds})

    @property
    def size(self) -> int:
        return _bytes_under(self.features)

    @property
    def size_of_others(self) -> int:
        return _bytes_under(self.features.parent) - self.size

    def remove(self) -> None:
        """The features stay if another head's run may go on with them."""
        shutil.rmtree(self._own, ignore_errors=True)
        if not any(self.features.glob(f"*/{self.checkpoint.name}")):
            shutil.rmtree(self.features, ignore_errors=True)


def _bytes_under(top: Path) -> int:
    files = (Path(folder, name) for folder, _, names in os.walk(top) for name in names)
    return sum(file.stat().st_size for file in files if file.exists())
