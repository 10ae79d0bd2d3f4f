"""What one text adds to a batch."""

from collections.abc import Sequence
from typing import NamedTuple


class Part(NamedTuple):
    tokens: Sequence[int]
    outputs: int
    """So many of the last tokens get logits, and so does each branch."""
    branches: Sequence[tuple[int, int]] = ()
    """Each is a (position, token) that stands in place of one of `tokens` but the first."""

    @property
    def rows(self) -> int:
        return len(self.tokens) + len(self.branches)

    @property
    def scored_rows(self) -> int:
        return self.outputs + len(self.branches)
