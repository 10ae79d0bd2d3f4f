"""Guessing with the multi-token prediction layers that a model was trained with."""

from collections.abc import Sequence

import numpy as np

from localspec.engine.decoder import Logits
from localspec.engine.drafters.head import Head, HeadDrafter
from localspec.runtime.state_log import States


class MtpDrafter(HeadDrafter):
    """One layer, which makes each later guess from its own state."""

    def _read(self, tokens: Sequence[int], states: States) -> None:
        self._head.decode(tokens, states, 0)

    def _begin(self, tokens: Sequence[int], states: States) -> Logits:
        self._head.decode(tokens, states, 1)
        self._state = self._head.own_states()[-1:].copy()
        return self._head.logits(0)

    def _extend(self, token: int) -> Logits:
        return self._begin([token], self._state)

    def _take(self, tokens: Sequence[int], rows: range) -> tuple[Sequence[int], States]:
        if rows.start == 1 and not self._rows:  # The first token has a row too, with no state.
            self._read(tokens[:1], np.zeros((1, self._head.states.width), np.float32))
            self._rows.append(0)
        return super()._take(tokens, rows)


class LayeredMtpDrafter(MtpDrafter):
    """A layer for each guess. The layers share the cache's cells, each with its own keys in them.

    So every layer reads every row, into cells that were freed for it just before.
    """

    def __init__(self, name: str, head: Head, layers: int) -> None:
        super().__init__(name, head)
        self.max_guesses = layers

    def _read(self, tokens: Sequence[int], states: States) -> None:
        length = self._head.length
        for layer in range(self.max_guesses):
            self._run(layer, length, tokens, states, 0)

    def _begin(self, tokens: Sequence[int], states: States) -> Logits:
        length = self._head.length
        for layer in range(1, self.max_guesses):
            self._run(layer, length, tokens, states, 0)
        self._newest = length + len(tokens) - 1
        self._tokens, self._states = [tokens[-1]], [states[-1]]
        return self._score(0, length, tokens, states)

    def _extend(self, token: int) -> Logits:
        """The next layer has seen none of the draft yet."""
        self._tokens.append(token)
        layer = len(self._tokens) - 1
        return self._score(layer, self._newest, self._tokens, np.array(self._states))

    def _score(self, layer: int, position: int, tokens: Sequence[int], states: States) -> Logits:
        self._run(layer, position, tokens, states, 1)
        self._states.append(self._head.own_states()[-1].copy())
        return self._head.logits(0)

    def _run(
        self, layer: int, position: int, tokens: Sequence[int], states: States, outputs: int
    ) -> None:
        self._head.rewind(position)
        self._head.select_layer(layer)
        self._head.decode(tokens, states, outputs)


class AssistantDrafter(MtpDrafter):
    """Gemma's. It attends to the target's cache, and makes every guess from the same position."""

    def _read(self, tokens: Sequence[int], states: States) -> None:
        """It has no cache to fill."""

    def _begin(self, tokens: Sequence[int], states: States) -> Logits:
        return super()._begin(tokens[-1:], states[-1:])

    def _take(self, tokens: Sequence[int], rows: range) -> tuple[Sequence[int], States]:
        return tokens[rows.start : rows.stop], self._head.states.read(rows.start - 1, rows.stop - 1)

    def _next_row(self) -> int:
        return self._head.states.end
