"""Loading or freeing a model on a thread of its own, while another thread steps other models.

llama.cpp may read and allocate on any thread. What computes goes to the stepping thread instead,
and takes turns with the other models there. So nothing is timed beside other work, and OpenMP
starts no second team of threads, which would make the first stop spinning.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from localspec.errors import CancelledError
from localspec.runtime.interrupts import thread_interrupt

TURN_SECONDS = 0.25
T = TypeVar("T")
_Computation = Callable[[Callable[[], float]], T]


class Chore(Generic[T]):
    """A chore starts at once. It calls `wake` when it has ended, and when it wants a turn."""

    def __init__(self, work: Callable[[], T], wake: Callable[[], None]) -> None:
        self.result = Future[T]()
        self._wake, self._lock, self._cancelled = wake, threading.Lock(), threading.Event()
        self._asked = deque[tuple[_Computation[Any], Future[Any]]]()
        threading.Thread(target=self._run, args=(work,)).start()

    def give_turns(self, others: Callable[[], None]) -> None:
        """Do what the chore has to compute, and call `others` between its turns."""
        while self._asked:
            compute, answer = self._asked.popleft()
            try:
                answer.set_result(compute(_PausingClock(others)))
            except BaseException as error:
                answer.set_exception(error)
                if not isinstance(error, Exception):
                    raise

    def cancel(self) -> None:
        """The stepping thread will give no more turns. A load ends at its next tensor."""
        with self._lock:
            self._cancelled.set()
        while self._asked:
            self._asked.popleft()[1].set_exception(CancelledError())

    def ask(self, compute: _Computation[Any]) -> Any:
        with self._lock:
            if self._cancelled.is_set():
                raise CancelledError
            self._asked.append((compute, answer := Future[Any]()))
        self._wake()
        return answer.result()

    def _run(self, work: Callable[[], T]) -> None:
        current_chore.set(self)
        thread_interrupt.set(self._cancelled)
        try:
            self.result.set_result(work())
        except BaseException as error:
            self.result.set_exception(error)
        self._wake()


current_chore = ContextVar[Chore[Any] | None]("current_chore", default=None)


def in_turn(compute: _Computation[T]) -> T:
    """Call `compute` on the stepping thread, with a clock that it must read between its batches."""
    chore = current_chore.get()
    result: T = chore.ask(compute) if chore else compute(time.perf_counter)
    return result


class _PausingClock:
    """Reading it ends a turn that has lasted long enough. It stands still until the next."""

    def __init__(self, others: Callable[[], None]) -> None:
        self._others, self._paused, self._began = others, 0.0, time.perf_counter()

    def __call__(self) -> float:
        reading = (now := time.perf_counter()) - self._paused
        if now - self._began >= TURN_SECONDS:
            self._others()
            self._began = time.perf_counter()
            self._paused += self._began - now
        return reading
