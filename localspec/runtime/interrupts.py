"""Ctrl-C and SIGTERM: as exceptions, and as a flag for code that must not be stopped halfway."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn

_ENDINGS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
thread_interrupt = ContextVar[threading.Event | None]("thread_interrupt", default=None)
"""On a thread that gets no signals, this event stands for Ctrl-C."""


class Terminated(SystemExit):
    """The process was told to end. An event loop lets only this kind of exception through."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def _terminate(number: int, _frame: object) -> NoReturn:
    raise Terminated(number)


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Within the block, SIGTERM and SIGHUP raise `Terminated`, unless they are being ignored."""
    numbers = [number for number in _ENDINGS if signal.getsignal(number) == signal.SIG_DFL]
    with _handling(numbers, _terminate):
        yield


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Within the block, Ctrl-C sets the event instead of raising KeyboardInterrupt.

    Raised inside a native callback, the exception would be printed and lost. Raised inside a
    step, it could leave a drafter's index half updated. `Terminated` sets the event too, and is
    raised as the block ends.
    """
    interrupted, endings = thread_interrupt.get() or threading.Event(), list[int]()

    def note(number: int, _frame: object) -> None:
        interrupted.set()
        if number != signal.SIGINT:
            endings.append(number)

    numbers = [number for number in _ENDINGS if signal.getsignal(number) is _terminate]
    try:
        with _handling([signal.SIGINT, *numbers], note):
            yield interrupted
    finally:
        if endings:
            raise Terminated(endings[0])


@contextmanager
def noted_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are only noted, so that the step in progress can end."""
    received: list[int] = []
    with _handling([signal.SIGINT, signal.SIGTERM], lambda number, _: received.append(number)):
        yield received


@contextmanager
def _handling(numbers: Sequence[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # Only it gets signals.
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)
