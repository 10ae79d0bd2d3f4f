"""How the drafters of several sequences share their batches.

A drafter does not call its model. It yields an `Ask`, and is resumed with the `Answer`. The policy
that it serves waits likewise, so every sequence can get as far as its next ask before any is run.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from localspec.engine.decoder import Clock

T = TypeVar("T")
Run = Callable[[Mapping[int, Any]], Sequence[Any]]


class Ask(NamedTuple):
    run: Run
    """This takes rows by slot, and gives a result for each. Asks with an equal one go together."""
    slot: int
    rows: Any


class Answer(NamedTuple):
    result: Any
    is_alone: bool
    """No other sequence is drafting, so the time since the ask is what it cost."""


Asking = Generator[Ask, Answer, T]


def answer_alone(asker: Asking[T]) -> T:
    try:
        ask = next(asker)
        while True:
            ask = asker.send(Answer(ask.run({ask.slot: ask.rows})[0], is_alone=True))
    except StopIteration as end:
        result: T = end.value
        return result


def answer_together(askers: Sequence[Asking[T]], clock: Clock) -> tuple[list[T], float]:
    """Return what each of them returns, and the seconds that their batches took."""
    results, seconds = dict[int, T](), 0.0
    waiting: dict[Run, dict[int, Ask]] = {}  # and then by asker

    def resume(index: int, answer: Any) -> None:
        try:
            ask = askers[index].send(answer)
            waiting.setdefault(ask.run, {})[index] = ask
        except StopIteration as end:
            results[index] = end.value

    for index in range(len(askers)):
        resume(index, None)
    while waiting:
        asks, started = waiting.pop(run := next(iter(waiting))), clock()
        answers = run({ask.slot: ask.rows for ask in asks.values()})
        seconds += clock() - started
        for index, result in zip(asks, answers, strict=True):
            resume(index, Answer(result, is_alone=False))
    return [results[index] for index in range(len(askers))], seconds
