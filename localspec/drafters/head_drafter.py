"""The drafting logic that all heads share.

Row t of a head is made from token t and the target's state at position t - 1, which is the state
that chose that token. So the newest token, which the target has yet to decode, has a row already.
"""

import sys
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from copy import copy
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import msgspec
import numpy as np

from localspec.engine.costs.cost_model import FixedCost, RunningCost
from localspec.engine.decoder import shared_prefix
from localspec.engine.sampling.sampler import Sampler
from localspec.engine.spec_decode.acceptance import Weight
from localspec.engine.spec_decode.asks import Ask, Asking, Run, answer_alone
from localspec.engine.spec_decode.drafter import DraftToken, ProposeCost, draft_token_from
from localspec.reporting import Advance
from localspec.runtime.batches.image_tokens import is_text
from localspec.runtime.batches.part import HeadOutput, HeadPart
from localspec.runtime.batches.scores import Scores, whole_row
from localspec.runtime.batches.state_log import States
from localspec.runtime.layout import SHORT_BACKLOG

if TYPE_CHECKING:  # Planning must not load llama.cpp.
    from localspec.runtime.head import HeadSlot
    from localspec.runtime.saved_state import CacheCopy

_WARM_UP_ROUNDS = 3
_WARM_UP_ROWS = 16


class HeadCopy(NamedTuple):
    cache: "CacheCopy | None"
    text: list[int]
    rows: list[int]


class HeadDrafter(ABC):
    """The head's cache holds the rows `_rows`, and after them those of this step's draft.

    A head that falls further behind than the log of states reaches skips the rows that are lost.
    Its own positions stay consecutive. That costs acceptance, and nothing else.
    """

    reads_states, drafts_blocks = True, False
    max_draft_length = sys.maxsize

    def __init__(self, name: str, head: "HeadSlot") -> None:
        self.name = name
        self._head = head
        self._text: list[int] = []
        self._rows: list[int] = []
        self._depth = 0
        self._path: Sequence[int] = ()
        self._is_alone = True
        self._row_cost, self._first_cost, self._later_cost = map(RunningCost, (0, 0, 0))

    @abstractmethod
    def _append(self, tokens: Sequence[int], states: States) -> Asking[Any]:
        """Add rows to the cache."""

    @abstractmethod
    def _begin(self, tokens: Sequence[int], states: States) -> Asking[Scores]:
        """Add the last rows of the text, and score the token after it."""

    @abstractmethod
    def _extend(self, token: int) -> Asking[Scores | None]:
        """Score what follows this token, the last of `_path`, or return None if it cannot."""

    def warm_up(self, advance: Advance) -> None:
        """Page the weights in and time them, on made-up states."""
        head, rows = self._head, _WARM_UP_ROWS
        if not self.reaches(rows + 3):
            return
        states = np.random.default_rng(0).standard_normal((rows, head.states.width), np.float32)
        timings = []
        for done in range(_WARM_UP_ROUNDS):
            advance(done / _WARM_UP_ROUNDS)
            head.rewind(0)
            marks = [perf_counter()]
            answer_alone(self._append(range(rows), states))
            head.wait()
            marks.append(perf_counter())
            scores = answer_alone(self._begin(range(2), states[:2]))
            marks.append(perf_counter())
            self._path = [int(whole_row(scores).argmax())]
            answer_alone(self._extend(self._path[0]))
            timings.append(np.diff([*marks, perf_counter()]) / (rows, 1, 1))
        self.rewind(0)
        least = np.min(timings, axis=0).tolist()
        self._row_cost, self._first_cost, self._later_cost = map(RunningCost, least)

    def share_costs(self, other: "HeadDrafter") -> None:
        """Take the timings of another slot of the same head, so that only one has to warm up."""
        self._row_cost, self._first_cost = other._row_cost, other._first_cost
        self._later_cost = other._later_cost

    def timings(self) -> list[float]:
        return [cost.seconds for cost in (self._row_cost, self._first_cost, self._later_cost)]

    def with_fixed_costs(self, timings: Any) -> Self:
        timings = msgspec.convert(timings, tuple[Weight, Weight, Weight])
        other = copy(self)  # The two share `_text` and `_rows`, which requests change in place.
        other._row_cost, other._first_cost, other._later_cost = map(FixedCost, timings)
        return other

    def copy(self) -> HeadCopy:
        return HeadCopy(self._head.copy(), list(self._text), list(self._rows))

    def restore(self, saved: HeadCopy) -> None:
        self._head.restore(saved.cache)
        self._text[:], self._rows[:] = saved.text, saved.rows
        self.rewind(len(self._text))

    def start(self, tokens: Sequence[int], sampler: Sampler) -> None:
        self._sampler = sampler
        self._head.start(tokens)
        self.rewind(shared_prefix(self._text, tokens))

    def rewind(self, length: int) -> None:
        del self._text[length:]
        del self._rows[bisect_left(self._rows, length) :]
        self._head.rewind(len(self._rows))
        del self._rows[self._head.length :]
        self._depth = 0

    def reaches(self, length: int) -> bool:
        return length <= self._head.capacity

    def propose_cost(self, depth: int, draft: Sequence[int] = ()) -> ProposeCost:
        later = self._later_cost.seconds
        if (walked := self._walked(depth, draft)) is None:  # Others may have begun the draft.
            first = self._first_cost.seconds + later * len(draft)
        else:
            first = later * (len(draft) - walked)
        return ProposeCost(first, later, max(0, self.max_draft_length - len(draft)))

    def backlog_seconds(self, tokens: Sequence[int]) -> float:
        return max(0, len(tokens) - self._next_row() - SHORT_BACKLOG) * self._row_cost.seconds

    def prefill(self, tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
        self._head.follow(tokens)
        self.rewind(len(tokens) - 1)
        missing = range(self._next_row(), min(len(tokens) - 1, self._head.states.end + 1))
        if len(missing) > SHORT_BACKLOG:
            seconds = 0.0
            for done in range(0, len(missing), self._head.max_batch):
                if len(missing) > 2 * self._head.max_batch:
                    yield done, len(missing)
                rows, started = missing[done : done + self._head.max_batch], perf_counter()
                answer_alone(self._append(*self._take(tokens, rows)))
                if rows.stop == missing.stop:
                    self._head.wait()
                seconds += perf_counter() - started
            self._row_cost.observe(seconds / len(missing))

    def propose(self, tokens: Sequence[int], draft: Sequence[int]) -> Asking[DraftToken | None]:
        if len(draft) >= self.max_draft_length or not self.reaches(len(tokens) + len(draft)):
            return None
        walked = self._walked(len(tokens), draft)
        if walked is None:
            for _ in self.prefill(tokens):
                pass
            if not self._head.states.start < len(tokens) - 1 <= self._head.states.end:
                return None
        started, scores = perf_counter(), None
        if walked is None:
            rows = range(self._next_row(), len(tokens))
            scores = yield from self._begin(*self._take(tokens, rows))
            self._depth, self._path = len(tokens), ()
        for end in range(walked or 0, len(draft)):
            self._path = draft[: end + 1]
            scores = yield from self._extend(draft[end])
        if scores is None:
            return None
        proposal = draft_token_from(scores, self.name, self._sampler, tokens, draft)
        if self._is_alone and walked is not None:
            self._later_cost.observe((perf_counter() - started) / (len(draft) - walked))
        elif self._is_alone and not draft:
            self._first_cost.observe(perf_counter() - started)
        return proposal

    def _walked(self, depth: int, draft: Sequence[int]) -> int | None:
        """Count the tokens of a draft that it need not read again, or return None to begin anew."""
        if depth != self._depth or not draft:
            return None
        if self.drafts_blocks:
            return len(draft) - 1
        walked = shared_prefix(self._path, draft[:-1])
        return walked if walked == len(self._path) else None

    def _ask(self, run: Run, rows: Any) -> Asking[Any]:
        result, self._is_alone = yield Ask(run, self._head.index, rows)
        return result

    def _decode(self, part: HeadPart) -> Asking[HeadOutput]:
        return self._ask(self._head.decode, part)

    def _next_row(self) -> int:
        return max(self._rows[-1] if self._rows else 0, self._head.states.start) + 1

    def _take(self, tokens: Sequence[int], rows: range) -> tuple[Sequence[int], States]:
        self._text += tokens[len(self._text) : rows.stop]
        self._rows += rows
        # The last state before an image makes a row too, for which any token will do.
        text = [token if is_text(token) else 0 for token in tokens[rows.start : rows.stop]]
        return text, self._head.states.read(rows.start - 1, rows.stop - 1)
