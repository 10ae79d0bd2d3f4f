"""What one text adds to a batch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from localspec.runtime.batches.scores import Scores
from localspec.runtime.batches.state_log import States


class Part(NamedTuple):
    tokens: Sequence[int]
    outputs: int
    """So many of the last tokens get logits."""
    parents: Sequence[int] = ()
    """So many of the last tokens form a `Tree`, whose root is the token before them."""

    @property
    def rows(self) -> int:
        return len(self.tokens)

    @property
    def stem(self) -> int:
        """Count the rows up to the tree's root, which all later rows follow."""
        return len(self.tokens) - len(self.parents)


class HeadPart(NamedTuple):
    """A head has a row for each token, state, or pair of them."""

    tokens: Sequence[int] | None
    states: States | None
    outputs: int = 0
    scored: int = 0
    """The scores of so many of the last outputs are read."""
    own: int = 0
    """The head's own states are read for so many of the last rows."""
    layer: int = 0

    @property
    def rows(self) -> int:
        return len(self.tokens or ()) if self.states is None else len(self.states)

    @property
    def kind(self) -> tuple[bool, bool, int]:
        """Only parts of one kind can share a batch."""
        return self.tokens is None, self.states is None, self.layer


class HeadOutput(NamedTuple):
    scores: Sequence[Scores]
    states: States


def passes(rows: Mapping[int, int], most_rows: int, *, even: bool = False) -> Iterator[list[int]]:
    """Divide slots that have so many `rows` among batches. In an `even` one, all have as many."""
    slots, total = list[int](), 0
    for slot in sorted(rows, key=lambda slot: (rows[slot] * even, slot)):
        if slots and (total + rows[slot] > most_rows or (even and rows[slot] != rows[slots[0]])):
            yield slots
            slots, total = [], 0
        slots.append(slot)
        total += rows[slot]
    yield slots
