"""How much longer a reply will run, which decides whether a drafter's prefill can be won back."""

from collections import deque

_REMEMBERED = 16
_ASSUMED = (8, 12, 16, 24, 32, 64, 128, 256, 512)  # These stay beside the replies that were seen.
# A prefill that was put off can still be made later, and one that was made in vain is lost.
_QUANTILE = 0.25


class ReplyLengths:
    def __init__(self) -> None:
        self._lengths = deque[int](maxlen=_REMEMBERED)

    def add(self, length: int) -> None:
        self._lengths.append(length)

    def remaining(self, generated: int) -> int:
        """A reply that has run long is expected to run at least as long again."""
        longer = sorted(each for each in (*_ASSUMED, *self._lengths) if each > generated)
        usual = longer[int(_QUANTILE * len(longer))] if longer else 0
        return max(usual - generated, generated)
