"""How the drafters of several sequences share their batches.

A drafter does not call its model. It yields an `Ask`, and gets an `AskResult` back. The policy
that it serves waits likewise, so every sequence can get as far as its next ask before any is run.
"""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from localspec.engine.decoder import Clock

T = TypeVar("T")
Run = Callable[[Mapping[int, Any]], Sequence[Any]]
_RATE, _MOST_EXTRA = 0.2, 1.5  # One stalled round must not move an estimate far.
_HOPE = 0.005  # A step that shows nothing makes sharing seem so much better, to get it tried again.


class Ask(NamedTuple):
    run: Run
    """This takes rows by slot, and gives a result for each. Asks with an equal one go together."""
    slot: int
    rows: Any


class AskResult(NamedTuple):
    result: Any
    is_alone: bool
    """No other sequence is drafting, so the time since the ask is what it cost."""


Asking = Generator[Ask, AskResult, T]


def answer_alone(asker: Asking[T]) -> T:
    try:
        ask = next(asker)
        while True:
            ask = asker.send(AskResult(ask.run({ask.slot: ask.rows})[0], is_alone=True))
    except StopIteration as end:
        result: T = end.value
        return result


class SharedDrafting:
    """It runs a step's asks in rounds of one from each sequence, and learns what that saves."""

    def __init__(self) -> None:
        self._extra = 0.0  # Each further ask adds this share of the first to a round's time.
        self._beginners = math.inf  # A step's first round usually has so many asks.
        self._askers = 1.0  # The next round should have so many.
        self._sizes: list[int] = []  # of the latest step's rounds
        self._seconds = 0.0

    def share(self, askers: float) -> float:
        """In a round of so many, an ask takes this share of its time alone."""
        return (1 + self._extra * (askers - 1)) / askers

    def next_share(self) -> float:
        """Drafts end at different lengths, so the last to go on pay more."""
        return self.share(self._askers)

    def answer(self, askers: Sequence[Asking[T]], clock: Clock) -> list[T]:
        """Return what each of them returns."""
        results = dict[int, T]()
        waiting: dict[Run, dict[int, Ask]] = {}  # and then by asker

        def resume(index: int, answer: Any) -> None:
            try:
                ask = askers[index].send(answer)
                waiting.setdefault(ask.run, {})[index] = ask
            except StopIteration as end:
                results[index] = end.value

        self._askers = self._beginners = min(self._beginners, len(askers))
        self._sizes, self._seconds = [], 0.0
        for index in range(len(askers)):
            resume(index, None)
        while waiting:
            batches, started = dict(waiting), clock()
            waiting.clear()
            answers = dict[int, Any]()
            for run, asks in batches.items():
                rows = {ask.slot: ask.rows for ask in asks.values()}
                answers.update(zip(asks, run(rows), strict=True))
            self._seconds, self._askers = self._seconds + clock() - started, len(answers)
            self._sizes.append(len(answers))
            for index, result in answers.items():
                resume(index, AskResult(result, is_alone=False))
        return [results[index] for index in range(len(askers))]

    def observe(self, seconds_alone: float) -> None:
        """The asks that were just answered would have taken so long, one after another."""
        asks, rounds = sum(self._sizes), len(self._sizes)
        if rounds:
            self._beginners += _RATE * (self._sizes[0] - self._beginners)
        else:
            self._beginners *= 1 + _RATE
        if asks > rounds and seconds_alone:
            extra = (asks * self._seconds / seconds_alone - rounds) / (asks - rounds)
            self._extra += _RATE * (min(max(0.0, extra), _MOST_EXTRA) - self._extra)
        else:
            self._extra *= 1 - _HOPE
