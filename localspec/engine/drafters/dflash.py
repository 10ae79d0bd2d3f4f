"""Guessing a whole block in one pass, with a DFlash or DFlash2 head."""

from collections.abc import Sequence

import numpy as np

from localspec.engine.decoder import Logits
from localspec.engine.drafters.head import Head, HeadDrafter
from localspec.models.heads import Block
from localspec.runtime.state_log import States


class DflashDrafter(HeadDrafter):
    """Its cache holds the target's states alone. A block is the newest token and then masks.

    Row i of the block scores the ith guess, whatever the guesses before it were.
    """

    def __init__(self, name: str, head: Head, block: Block) -> None:
        super().__init__(name, head)
        self._block = block
        self.max_guesses = block.size - 1

    def _read(self, tokens: Sequence[int], states: States) -> None:
        self._head.decode(None, states, 0)

    def _begin(self, tokens: Sequence[int], states: States) -> Logits:
        self._read(tokens, states)
        self._run([tokens[-1], *[self._block.mask] * self.max_guesses])
        self._place = 1
        return self._scores()

    def _extend(self, token: int) -> Logits | None:
        self._place += 1
        return self._scores() if self._place < self._block.size else None

    def _run(self, block: Sequence[int]) -> None:
        self._head.decode(block, None, len(block))

    def _scores(self) -> Logits:
        return self._head.logits(self._place)

    def reaches(self, length: int) -> bool:
        return length + self.max_guesses <= self._head.capacity


class Dflash2Drafter(DflashDrafter):
    """Each place has k candidates, scored after each candidate of the place before it.

    A row of the lattice holds the k ids and then the k × k scores.
    """

    def _run(self, block: Sequence[int]) -> None:
        self._head.decode(block, None, 0)
        self._lattice, self._previous = self._head.own_states(), 0

    def _extend(self, token: int) -> Logits | None:
        if self._place >= self._block.size or token not in (candidates := self._candidates()):
            self._place = self._block.size  # Another drafter has left the lattice.
            return None
        self._previous = candidates.index(token)
        return super()._extend(token)

    def _scores(self) -> Logits:
        count = self._block.candidates
        scores = self._lattice[self._place, count : count + count * count].reshape(count, count)
        logits = np.full(self._block.vocabulary, -np.inf, np.float32)
        logits[self._candidates()] = scores[self._previous]
        return logits

    def _candidates(self) -> list[int]:
        ids: list[int] = self._lattice[self._place, : self._block.candidates].astype(int).tolist()
        return ids
