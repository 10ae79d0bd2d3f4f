"""The models that are loaded, and the one thread that loads, steps and unloads them.

A request holds a lease on its model, which stays loaded for that long. Leases are granted in order,
so a model that waits for room is not starved by requests for one that has it.
"""

import gc
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import psutil

from localspec.engine.events import Statistics
from localspec.errors import LocalspecError
from localspec.llm.jobs import Load, Worker
from localspec.llm.llm import LLM
from localspec.reporting import GIB
from localspec.runtime.heap import return_free_pages
from localspec.server.failures import as_api_error, not_loadable, shutting_down
from localspec.server.models.loading import Loader
from localspec.server.models.registry import ServedModel
from localspec.server.observer import Observer

_IDLE_SECONDS = 0.2  # between looks at whether to stop
_KEEP_SECONDS = 600.0  # for a model other than the default
_RECENT_REPLIES = 10
_MOST_CACHE_RAM, _SHARE_OF_FREE_RAM = 8 * GIB, 0.5
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Lease:
    model: ServedModel
    worker: Future[Worker[Any, Any]] = field(default_factory=Future)
    is_announced: bool = False


@dataclass
class Resident:
    worker: Worker[Any, Any]
    last_used: float
    keep_seconds: float
    recent: deque[Statistics] = field(default_factory=lambda: deque(maxlen=_RECENT_REPLIES))

    @property
    def recent_figures(self) -> Statistics:
        return Statistics.total(list(self.recent))


class ModelPool:
    """Use as a context manager. Any thread may call all but `work`."""

    def __init__(
        self,
        loader: Loader,
        observer: Observer,
        *,
        cache_ram: int | None = None,
        keep_seconds: float | None = None,
    ) -> None:
        self.loader, self._observer, self._clock = loader, observer, time.monotonic
        self._cache_ram, self._keep_seconds = cache_ram, keep_seconds
        self._residents: dict[ServedModel, Resident] = {}
        self._leases: list[_Lease] = []
        self._lock, self._arrival = threading.RLock(), threading.Event()
        self._is_closed = False

    def __enter__(self) -> "ModelPool":
        self._start(self.loader.default)
        return self

    def __exit__(self, *_: object) -> None:
        while self._residents:
            self._residents.popitem()[1].worker.close()

    @contextmanager
    def lease(
        self, model: ServedModel, keep_seconds: float | None = None
    ) -> Iterator[Future[Worker[Any, Any]]]:
        """`keep_seconds` says how long the model stays after this use."""
        lease, is_outdated = _Lease(model), self.loader.is_outdated(model)
        with self._lock:
            if self._is_closed:
                raise shutting_down()
            if model in self._residents and not (is_outdated or self._waiting()):
                lease.worker.set_result(self._residents[model].worker)
            self._leases.append(lease)
        if not lease.worker.done():
            self._arrival.set()
        try:
            yield lease.worker
        finally:
            with self._lock:
                self._leases.remove(lease)
                self.keep(model, keep_seconds)
                if self._waiting():
                    self._arrival.set()

    def keep(self, model: ServedModel, seconds: float | None) -> None:
        with self._lock:
            if resident := self._residents.get(model):
                resident.last_used = self._clock()
                resident.keep_seconds = self._usual_keep(model) if seconds is None else seconds

    def note_replies(self, model: ServedModel, replies: Iterable[Statistics]) -> None:
        """Their figures may go on growing, so a reply counts while it is written."""
        if resident := self._residents.get(model):
            resident.recent.extend(replies)

    @property
    def residents(self) -> dict[ServedModel, Resident]:
        with self._lock:
            return dict(self._residents)

    @property
    def load(self) -> Load:
        with self._lock:
            loads = [each.worker.load for each in self._residents.values()]
            loads.append(Load(waiting=len(self._waiting())))
        return Load(*map(sum, zip(*loads, strict=True)))

    @property
    def seconds_left(self) -> dict[ServedModel, float]:
        """This says for each loaded model how long it stays if nothing uses it."""
        with self._lock:
            now, residents = self._clock(), self._residents.items()
            return {model: it.last_used + it.keep_seconds - now for model, it in residents}

    def work(self, until: Callable[[], bool]) -> None:
        was_busy = False
        try:
            while not until():
                self._arrival.clear()
                self._unload_unused()
                self._grant_leases()
                if not (is_busy := self._step()):
                    if was_busy:
                        return_free_pages()
                    self._arrival.wait(_IDLE_SECONDS)
                was_busy = is_busy
        finally:
            with self._lock:
                self._is_closed = True
                for lease in self._waiting():
                    lease.worker.set_exception(shutting_down())
            for resident in self._residents.values():
                resident.worker.refuse_jobs()

    def _step(self) -> bool:
        """The observer follows the first model that has anything to show."""
        stepped = [(it.worker, it.worker.step()) for it in self._residents.values()]
        worker, events = next((each for each in stepped if each[1]), (None, ()))
        if worker:
            self._observer.working_on(worker.model)
        self._observer.stepped(events, self.load)
        return bool(events) or any(each.load.busy or each.load.waiting for each, _ in stepped)

    def _waiting(self) -> list[_Lease]:
        with self._lock:
            return [lease for lease in self._leases if not lease.worker.done()]

    def _grant_leases(self) -> None:
        for lease in self._waiting():
            model = lease.model
            if lease not in self._leases:  # Its client has left during an earlier load.
                continue
            try:
                if not self._drop_outdated(model):
                    return
                if model not in self._residents:
                    if not lease.is_announced:
                        lease.is_announced = True
                        self._observer.switching(f"A request asks for {model.name}.")
                    if not self._make_room(model):
                        return
                    self._start(model)
                lease.worker.set_result(self._residents[model].worker)
            except Exception as error:  # The other models go on.
                _log.debug("A model could not be loaded.", exc_info=True)
                if isinstance(error, LocalspecError):
                    error = not_loadable(model.name, model.named.path, error, self._observer.notice)
                lease.worker.set_exception(as_api_error(error))

    def _drop_outdated(self, wanted: ServedModel) -> bool:
        """Return False while the old form of the wanted model still has replies to finish."""
        for model in (wanted, *(each for each in list(self._residents) if each != wanted)):
            if self.loader.is_outdated(model):
                if model in self._residents:
                    self._unload(model, "since it has changed on disk")
                if model not in self._residents:
                    self.loader.forget(model)
        return not self.loader.is_outdated(wanted)

    def _make_room(self, model: ServedModel) -> bool:
        """Return False if the room is held by models that are still in use."""
        unused = [each for each in self._residents if self._is_unused(each)]
        if not self._fits(model, self._residents.keys() - unused):
            return False
        for other in sorted(unused, key=lambda each: self._residents[each].last_used):
            if not self._fits(model, self._residents):
                self._unload(other, f"to make room for {model.name}")
        if not self._fits(model, self._residents):
            return False
        needed, machine = self.loader.footprint(model), self.loader.machine
        on_own_gpu = machine.gpus and not machine.unified
        self._share_cache_ram(reserved=needed.ram + (0 if on_own_gpu else needed.total))
        return True

    def _fits(self, model: ServedModel, beside: Iterable[ServedModel]) -> bool:
        """Whether a model fits alone was settled when it was planned."""
        alone, others = self.loader.footprint(model), [*map(self.loader.footprint, beside)]
        return not others or sum(others, alone).fits(self.loader.machine)

    def _start(self, model: ServedModel) -> None:
        self._observer.switching("")
        worker = self.loader.start(model)
        worker.arrival = self._arrival
        with self._lock:
            self._residents[model] = Resident(worker, self._clock(), self._usual_keep(model))
        self._share_cache_ram()
        self._observer.working_on(worker.model)

    def _unload_unused(self) -> None:
        for model, seconds in self.seconds_left.items():
            if seconds <= 0 and not any(lease.model == model for lease in self._waiting()):
                self._unload(model, "since it is unused")

    def _unload(self, model: ServedModel, reason: str) -> None:
        with self._lock:  # No lease may be granted between the look and the removal.
            if not self._is_unused(model):
                return
            resident = self._residents.pop(model)
        self._observer.switching(f"Unloading {model.name}, {reason}.")
        resident.worker.close()
        del resident
        gc.collect()  # An engine's parts point at each other, and hold its caches.
        return_free_pages()
        self._share_cache_ram()

    def _share_cache_ram(self, *, reserved: int = 0) -> None:
        """`reserved` bytes of the free RAM are about to be taken."""
        free = psutil.virtual_memory().available + self.load.prompt_cache_bytes - reserved
        spare = min(_MOST_CACHE_RAM, max(0, int(_SHARE_OF_FREE_RAM * free)))
        llms = [it.worker for it in self._residents.values() if isinstance(it.worker, LLM)]
        for llm in llms:
            llm.slots.limit((spare if self._cache_ram is None else self._cache_ram) // len(llms))

    def _is_unused(self, model: ServedModel) -> bool:
        with self._lock:
            return not any(each.model == model and each.worker.done() for each in self._leases)

    def _usual_keep(self, model: ServedModel) -> float:
        if self._keep_seconds is not None:
            return self._keep_seconds
        return math.inf if model == self.loader.default else _KEEP_SECONDS
