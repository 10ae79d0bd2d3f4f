"""What all drafters that read the target's hidden states have in common.

Row t of a head is made from token t and the target's state at position t - 1, which is the state
that chose that token. So the newest token, which the target has not read yet, already has a row.
"""

import sys
import time
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from localspec.engine.costs import Estimate, FixedEstimate
from localspec.engine.decoder import Clock, Logits, shared_prefix
from localspec.engine.drafters.base import SHORT_BACKLOG, Guess, Quote, guess_from
from localspec.engine.sampler import Sampler
from localspec.reporting import Advance
from localspec.runtime.state_log import StateLog, States

_REHEARSALS = 3
_REHEARSED_ROWS = 16


class Head(Protocol):
    """runtime/head.py describes it."""

    max_batch: int
    states: StateLog

    @property
    def capacity(self) -> int: ...

    @property
    def length(self) -> int: ...

    def decode(self, tokens: Sequence[int] | None, states: States | None, outputs: int) -> None: ...

    def encode(self, states: States) -> States: ...

    def logits(self, output: int) -> Logits: ...

    def own_states(self) -> States: ...

    def select_layer(self, layer: int) -> None: ...

    def rewind(self, length: int) -> None: ...

    def copy(self) -> Any: ...

    def restore(self, saved: Any) -> None: ...


class HeadCopy(NamedTuple):
    cache: Any
    text: list[int]
    rows: list[int]

    @property
    def size(self) -> int:
        return int(self.cache.size) if self.cache else 0


class HeadDrafter(ABC):
    """The head's cache holds the rows `_rows`, and after them those of this step's guesses.

    A head that falls further behind than the log of states reaches skips the rows that are lost.
    Its own positions stay consecutive. That costs acceptance, and nothing else.
    """

    reads_states = True
    max_guesses = sys.maxsize
    """In one step."""

    def __init__(self, name: str, head: Head, clock: Clock = time.perf_counter) -> None:
        self.name = name
        self._head, self._clock = head, clock
        self._text: list[int] = []
        self._rows: list[int] = []
        self._depth = 0
        """The length of the text that this step's guesses follow."""
        self._path: list[int] = []
        """The part of the draft that it has been told."""
        self._row_cost, self._first_cost, self._later_cost = Estimate(), Estimate(), Estimate()

    @abstractmethod
    def _read(self, tokens: Sequence[int], states: States) -> None:
        """Add rows to the cache."""

    @abstractmethod
    def _begin(self, tokens: Sequence[int], states: States) -> Logits:
        """Add the last rows of the text, and score the token after it."""

    @abstractmethod
    def _extend(self, token: int) -> Logits | None:
        """Score the token after this one, which follows those given so far. None if it cannot."""

    def rehearse(self, advance: Advance) -> None:
        """Page the weights in and time them, on made-up states."""
        head, rows = self._head, _REHEARSED_ROWS
        if not self.reaches(rows + 3):
            return
        states = np.random.default_rng(0).standard_normal((rows, head.states.width), np.float32)
        timings = []
        for done in range(_REHEARSALS):
            advance(done / _REHEARSALS)
            head.rewind(0)
            marks = [self._clock()]
            self._read(range(rows), states)
            marks.append(self._clock())
            token = int(self._begin(range(2), states[:2]).argmax())
            marks.append(self._clock())
            self._extend(token)
            timings.append(np.diff([*marks, self._clock()]) / (rows, 1, 1))
        self.rewind(0)
        least = np.min(timings, axis=0).tolist()
        self._row_cost, self._first_cost, self._later_cost = map(Estimate, least)

    def share_costs(self, other: "HeadDrafter") -> None:
        """In place of a rehearsal, with another slot of the same head."""
        self._row_cost, self._first_cost = other._row_cost, other._first_cost
        self._later_cost = other._later_cost

    def timings(self) -> list[float]:
        return [cost.seconds for cost in (self._row_cost, self._first_cost, self._later_cost)]

    def priced(self, timings: Any) -> Self:
        if not all(0 <= seconds < 1e6 for seconds in timings):
            raise ValueError("impossible costs of a head")
        other = copy(self)  # The two share `_text` and `_rows`, which requests change in place.
        other._row_cost, other._first_cost, other._later_cost = map(FixedEstimate, timings)
        return other

    def copy(self) -> HeadCopy:
        return HeadCopy(self._head.copy(), list(self._text), list(self._rows))

    def restore(self, saved: HeadCopy) -> None:
        self._head.restore(saved.cache)
        self._text, self._rows = list(saved.text), list(saved.rows)
        self.rewind(len(self._text))

    def start(self, tokens: Sequence[int], sampler: Sampler) -> None:
        self._sampler = sampler
        self.rewind(shared_prefix(self._text, tokens))

    def rewind(self, length: int) -> None:
        del self._text[length:]
        del self._rows[bisect_left(self._rows, length) :]
        self._head.rewind(len(self._rows))
        del self._rows[self._head.length :]
        self._depth = 0

    def reaches(self, length: int) -> bool:
        return length <= self._head.capacity

    def quote(self, depth: int, draft: Sequence[int] = ()) -> Quote:
        later = self._later_cost.seconds
        if depth == self._depth:
            first = later * (len(draft) - len(self._path))
        else:  # It has to walk through a draft that others began.
            first = self._first_cost.seconds + later * len(draft)
        return Quote(first, later, max(0, self.max_guesses - len(draft)))

    def backlog_seconds(self, tokens: Sequence[int]) -> float:
        return max(0, len(tokens) - self._next_row() - SHORT_BACKLOG) * self._row_cost.seconds

    def catch_up(self, tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
        self.rewind(len(tokens) - 1)
        unread = range(self._next_row(), min(len(tokens) - 1, self._head.states.end + 1))
        if len(unread) > SHORT_BACKLOG:
            for done in range(0, len(unread), self._head.max_batch):
                if len(unread) > 2 * self._head.max_batch:
                    yield done, len(unread)
                rows, started = unread[done : done + self._head.max_batch], self._clock()
                self._read(*self._take(tokens, rows))
                self._row_cost.observe((self._clock() - started) / len(rows))

    def propose(self, tokens: Sequence[int], draft: Sequence[int], limit: int) -> list[Guess]:
        if len(draft) >= self.max_guesses or not self.reaches(len(tokens) + len(draft)):
            return []
        told = len(self._path)
        is_begun = len(tokens) == self._depth and told < len(draft) and draft[:told] == self._path
        if not is_begun:
            for _ in self.catch_up(tokens):
                pass
            if not self._head.states.start < len(tokens) - 1 <= self._head.states.end:
                return []
        started, logits = self._clock(), None
        if not is_begun:
            logits = self._begin(*self._take(tokens, range(self._next_row(), len(tokens))))
            self._depth, self._path, told = len(tokens), [], 0
        for token in draft[told:]:
            self._path.append(token)
            logits = self._extend(token)
        if logits is None:
            return []
        guess = guess_from(logits, self.name, self._sampler, tokens, draft)
        if is_begun:
            self._later_cost.observe((self._clock() - started) / (len(draft) - told))
        elif not draft:
            self._first_cost.observe(self._clock() - started)
        return [guess]

    def _next_row(self) -> int:
        return max(self._rows[-1] if self._rows else 0, self._head.states.start) + 1

    def _take(self, tokens: Sequence[int], rows: range) -> tuple[Sequence[int], States]:
        """The inputs of rows that are about to join the cache."""
        self._text += tokens[len(self._text) : rows.stop]
        self._rows += rows
        return tokens[rows.start : rows.stop], self._head.states.read(rows.start - 1, rows.stop - 1)
