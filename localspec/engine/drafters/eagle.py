"""Guessing with an EAGLE-3 or EAGLE 3.1 head: one layer over three of the target's states."""

from collections.abc import Sequence

import numpy as np

from localspec.engine.decoder import Logits
from localspec.engine.drafters.head import Head, HeadDrafter
from localspec.models.heads import EAGLE_TAPS, HostNorms
from localspec.runtime.state_log import States


class EagleDrafter(HeadDrafter):
    """llama.cpp knows nothing of the two norms of 3.1, so they are applied here, on the way in."""

    def __init__(self, name: str, head: Head, norms: HostNorms) -> None:
        super().__init__(name, head)
        self._norms = norms

    def _read(self, tokens: Sequence[int], states: States) -> None:
        self._head.decode(tokens, self._fuse(states), 0)

    def _begin(self, tokens: Sequence[int], states: States) -> Logits:
        return self._score(tokens, self._fuse(states))

    def _extend(self, token: int) -> Logits:
        return self._score([token], self._state)

    def _fuse(self, states: States) -> States:
        if self._norms.each_tap:  # Their gains are part of the projection.
            taps = states.reshape(len(states), EAGLE_TAPS, -1)
            states = self._normalised(taps).reshape(states.shape)
        return self._head.encode(states)

    def _score(self, tokens: Sequence[int], states: States) -> Logits:
        # Its graph selects no rows: with one output, that would be the first token's.
        rows, gain = len(tokens), self._norms.output_gain
        self._head.decode(tokens, states, rows)
        state = self._head.own_states()[-1:]
        self._state = state.copy() if gain is None else self._normalised(state) * gain
        return self._head.logits(rows - 1)

    def _normalised(self, states: States) -> States:
        squares = np.square(states).mean(axis=-1, keepdims=True)
        return np.asarray(states / np.sqrt(squares + self._norms.epsilon), np.float32)
