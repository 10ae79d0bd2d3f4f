"""A head's weights in a mapped file, so that a kill loses only the step in progress.

A checkpoint for each step would wear out a disk. Here a step only changes pages in RAM, which
outlive the process, and the system writes them out when it likes. A kill during the copy leaves
some weights one step behind the others, which does no harm.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from localspec.store.files import replacing

Arrays = Mapping[str, NDArray[np.float32]]
_PLACE = 2  # The file begins with the number of a round, and that of its steps so far.


class Journal:
    def __init__(self, path: Path, initial: Arrays) -> None:
        """A file that is missing or damaged begins again from the `initial` weights."""
        self._shapes = {name: array.shape for name, array in initial.items()}
        if not _is_sound(path, _PLACE + sum(array.size for array in initial.values())):
            flat = [np.zeros(_PLACE, np.float32), *(array.ravel() for array in initial.values())]
            with replacing(path, private=True) as scratch, scratch.open("wb") as file:
                np.save(file, np.concatenate(flat))
        self._values: NDArray[np.float32] = np.load(path, mmap_mode="r+")

    def arrays(self) -> dict[str, NDArray[np.float32]]:
        """These are views of the file."""
        ends = np.cumsum([np.prod(shape) for shape in self._shapes.values()])
        parts = zip(self._shapes.items(), np.split(self._values[_PLACE:], ends[:-1]), strict=True)
        return {name: part.reshape(shape) for (name, shape), part in parts}

    def write(self, arrays: Arrays, number: int, steps: int) -> None:
        for name, stored in self.arrays().items():
            stored[...] = arrays[name]
        self._values[:_PLACE] = number, steps


def place_in(path: Path) -> tuple[int, int]:
    """Return the latest round's number and its steps so far."""
    with suppress(OSError, ValueError, EOFError):
        number, steps = np.load(path, mmap_mode="r")[:_PLACE]
        return int(number), int(steps)
    return 0, 0


def _is_sound(path: Path, size: int) -> bool:
    with suppress(OSError, ValueError, EOFError):
        values = np.load(path, mmap_mode="r")
        return values.shape == (size,) and bool(np.isfinite(values).all())
    return False
