"""The thread that owns the engine: it gives waiting requests their slots, and steps the loop."""

import logging
import threading
from collections import abc, deque
from collections.abc import Callable
from dataclasses import dataclass

from localspec.chat.processor import PreparedRequest
from localspec.engine.events import Finished, PrefillProgress, Step
from localspec.engine.loop import Engine, step
from localspec.engine.sequence import Sequence
from localspec.errors import LocalspecError
from localspec.llm.pair import Pair
from localspec.llm.slot_manager import SlotManager
from localspec.runtime.heap import return_free_pages
from localspec.server.failures import ApiError, as_api_error, disconnected, shutting_down
from localspec.server.observer import Observer, ServerLoad

_IDLE_SECONDS = 0.2  # between looks at whether to stop
_log = logging.getLogger(__name__)

Delivery = Step | Finished | ApiError


@dataclass(eq=False)
class Job:
    prepared: PreparedRequest
    deliver: Callable[[Delivery], None]
    """The worker's thread calls this. The last call is with anything but a Step."""
    cancelled: bool = False
    """Any thread may set it."""


class Worker:
    def __init__(self, pair: Pair, cache_ram: int, observer: Observer) -> None:
        self._pair, self._observer = pair, observer
        self._slots = SlotManager(pair, cache_ram)
        self._scheduler = pair.batch_scheduler(pair.engine.policy)
        self._waiting: deque[Job] = deque()
        self._running: dict[Sequence, tuple[Job, Engine]] = {}
        self._arrival = threading.Condition()
        self._is_closed = False
        self.load = ServerLoad(len(pair.slots), 0, 0, 0)

    def submit(self, job: Job) -> None:
        """Any thread may call this."""
        with self._arrival:
            if self._is_closed:
                raise shutting_down()
            self._waiting.append(job)
            self._arrival.notify()

    def work(self, until: Callable[[], bool]) -> None:
        was_busy = False
        try:
            while not until():
                self._admit_waiting()
                events = self._step() if self._running else []
                self._free_slots()
                self._observer.stepped(events, self.load)
                if was_busy and not events:
                    return_free_pages()
                was_busy = bool(events)
        finally:
            with self._arrival:
                self._is_closed = True
            for job in (*self._waiting, *(job for job, _ in self._running.values())):
                job.deliver(shutting_down())

    def _admit_waiting(self) -> None:
        with self._arrival:
            if not self._running and not self._waiting:
                self._arrival.wait(_IDLE_SECONDS)
            for job in [job for job in self._waiting if job.cancelled]:
                self._waiting.remove(job)
                job.deliver(disconnected())
            count = min(self._slots.free, len(self._waiting))
            jobs = [self._waiting.popleft() for _ in range(count)]
        for job in jobs:
            try:
                self._admit(job)
            except Exception as error:  # Only this request fails.
                _log.debug("A request could not be given a slot.", exc_info=True)
                job.deliver(_fault(error))
        if jobs:
            self._free_slots()  # A reply may have no room for a single token.

    def _admit(self, job: Job) -> None:
        prepared = job.prepared
        engine = self._slots.acquire(
            prepared.prompt, prepared.request.cache_salt, reuse=prepared.reuse_cache
        )
        try:
            self._running[engine.begin(prepared.prompt, prepared.request)] = job, engine
        except Exception:
            self._slots.release(engine)
            raise

    def _step(self) -> abc.Sequence[PrefillProgress | Step]:
        try:
            events = step(list(self._running), self._scheduler)
        except Exception as error:  # One batch fails together, but the server goes on.
            _log.debug("A step failed.", exc_info=True)
            for seq in list(self._running):
                seq.target.rewind(0)
                self._release(seq).deliver(_fault(error))
            self._pair.rewind_drafts(0)
            return []
        for seq, event in events.items():
            if isinstance(event, Step):
                self._running[seq][0].deliver(event)
        return list(events.values())

    def _free_slots(self) -> None:
        """A client learns of its reply's end only when `load` says so too."""
        over = [seq for seq, (job, _) in self._running.items() if seq.is_over or job.cancelled]
        jobs = [self._release(seq) for seq in over]
        slots, cached_bytes = len(self._pair.slots), self._slots.prompt_cache_bytes
        self.load = ServerLoad(slots, len(self._running), len(self._waiting), cached_bytes)
        for seq, job in zip(over, jobs, strict=True):
            try:
                job.deliver(seq.finish())
            except Exception as error:
                job.deliver(as_api_error(error))

    def _release(self, seq: Sequence) -> Job:
        job, engine = self._running.pop(seq)
        self._slots.release(engine)
        return job


def _fault(error: Exception) -> ApiError:
    return ApiError(500, str(error)) if isinstance(error, LocalspecError) else as_api_error(error)
