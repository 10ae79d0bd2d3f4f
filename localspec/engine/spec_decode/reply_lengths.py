"""How much longer a reply will run, which decides whether a drafter's prefill can be won back."""

from collections import deque
from statistics import median_high

_REMEMBERED = 16
_ASSUMED = (16, 32, 64, 256, 512)  # These stay beside the replies that were seen.


class ReplyLengths:
    def __init__(self) -> None:
        self._lengths = deque[int](maxlen=_REMEMBERED)

    def add(self, length: int) -> None:
        self._lengths.append(length)

    def remaining(self, generated: int) -> int:
        """A reply is expected to have the usual length, or to run as long again as it has."""
        usual = median_high((*_ASSUMED, *self._lengths))
        return max(usual - generated, generated)
