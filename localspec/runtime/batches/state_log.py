"""The target's hidden states for its latest tokens, kept until a head reads them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

States = NDArray[np.float32]  # [token, width]


class LogCopy(NamedTuple):
    start: int
    rows: States


class StateLog:
    """This ring buffer holds the positions from `start` up to `end`."""

    def __init__(self, capacity: int, width: int) -> None:
        self.capacity, self.width = capacity, width
        self.start = self.end = 0
        self._rows = np.empty((capacity, width), np.float32)

    def write(self, position: int, rows: States) -> None:
        """All later positions are dropped, and so are the earlier ones if this leaves a gap."""
        if not self.start <= position <= self.end:
            self.start = position
        self.end = position + len(rows)
        self._rows[np.arange(position, self.end) % self.capacity] = rows
        self.start = max(self.start, self.end - self.capacity)

    def truncate(self, length: int) -> None:
        self.start, self.end = min(self.start, length), min(self.end, length)

    def read(self, start: int, end: int) -> States:
        assert self.start <= start <= end <= self.end
        return self._rows[np.arange(start, end) % self.capacity]

    @property
    def size(self) -> int:
        return (self.end - self.start) * self.width * self._rows.itemsize

    def copy(self) -> LogCopy:
        return LogCopy(self.start, self.read(self.start, self.end))

    def restore(self, saved: LogCopy) -> None:
        self.start = self.end = saved.start
        self.write(*saved)
