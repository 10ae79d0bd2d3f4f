"""The thread that owns the engine: it seats the requests that wait, and turns the loop."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from localspec.chat.exchange import Exchange
from localspec.engine.events import Finished, Reading, Step
from localspec.engine.loop import Engine, turn
from localspec.engine.pair import Pair
from localspec.engine.run import Run
from localspec.engine.seats import Seats
from localspec.errors import LocalspecError
from localspec.runtime.heap import return_free_pages
from localspec.server.failures import ApiError, as_api_error, disconnected, shutting_down
from localspec.server.observer import Load, Observer

_IDLE_SECONDS = 0.2  # between looks at whether to stop
_log = logging.getLogger(__name__)

Delivery = Step | Finished | ApiError


@dataclass(eq=False)
class Job:
    exchange: Exchange
    deliver: Callable[[Delivery], None]
    """Called on the worker's thread. The last call is with anything but a Step."""
    cancelled: bool = False
    """Any thread may set it."""


class Worker:
    def __init__(self, pair: Pair, cache_ram: int, observer: Observer) -> None:
        self._pair, self._observer = pair, observer
        self._seats, self._crowd = Seats(pair, cache_ram), pair.crowd(pair.engine.scheduler)
        self._waiting: deque[Job] = deque()
        self._running: dict[Run, tuple[Job, Engine]] = {}
        self._arrival = threading.Condition()
        self._is_closed = False
        self.load = Load(len(pair.slots), 0, 0, 0)
        """As of the last turn."""

    def submit(self, job: Job) -> None:
        """From any thread."""
        with self._arrival:
            if self._is_closed:
                raise shutting_down()
            self._waiting.append(job)
            self._arrival.notify()

    def work(self, until: Callable[[], bool]) -> None:
        was_busy = False
        try:
            while not until():
                self._seat_waiting()
                events = self._turn() if self._running else []
                self._free_slots()
                self._observer.turned(events, self.load)
                if was_busy and not events:
                    return_free_pages()
                was_busy = bool(events)
        finally:
            with self._arrival:
                self._is_closed = True
            for job in (*self._waiting, *(job for job, _ in self._running.values())):
                job.deliver(shutting_down())

    def _seat_waiting(self) -> None:
        with self._arrival:
            if not self._running and not self._waiting:
                self._arrival.wait(_IDLE_SECONDS)
            for job in [job for job in self._waiting if job.cancelled]:
                self._waiting.remove(job)
                job.deliver(disconnected())
            count = min(self._seats.free, len(self._waiting))
            jobs = [self._waiting.popleft() for _ in range(count)]
        for job in jobs:
            exchange = job.exchange
            engine = self._seats.take(exchange.prompt, reuse=exchange.reuse_cache)
            self._running[engine.begin(exchange.prompt, exchange.request)] = job, engine
        if jobs:
            self._free_slots()  # A reply may have no room for a single token.

    def _turn(self) -> Sequence[Reading | Step]:
        try:
            events = turn(list(self._running), self._crowd)
        except Exception as error:  # The runs of one batch fail together, but the server goes on.
            _log.debug("A step failed.", exc_info=True)
            for run in list(self._running):
                run.target.rewind(0)
                self._release(run).deliver(_fault(error))
            self._pair.rewind_drafts(0)
            return []
        for run, event in events.items():
            if isinstance(event, Step):
                self._running[run][0].deliver(event)
        return list(events.values())

    def _free_slots(self) -> None:
        """A client learns of its reply's end only when `load` says so too."""
        over = [run for run, (job, _) in self._running.items() if run.is_over or job.cancelled]
        jobs = [self._release(run) for run in over]
        slots, parked = len(self._pair.slots), self._seats.parked_bytes
        self.load = Load(slots, len(self._running), len(self._waiting), parked)
        for run, job in zip(over, jobs, strict=True):
            try:
                job.deliver(run.finish())
            except LocalspecError as error:
                job.deliver(as_api_error(error))

    def _release(self, run: Run) -> Job:
        job, engine = self._running.pop(run)
        self._seats.release(engine)
        return job


def _fault(error: Exception) -> ApiError:
    return ApiError(500, str(error)) if isinstance(error, LocalspecError) else as_api_error(error)
