"""Writing one model's replies: it gives waiting requests their slots, and steps the loop."""

import logging
from collections import abc

from localspec.engine.events import Finished, PrefillProgress, Step
from localspec.engine.loop import Engine, step
from localspec.engine.sequence import Sequence
from localspec.llm.jobs import Job, Worker, fault
from localspec.llm.pair import Pair
from localspec.llm.slot_manager import SlotManager
from localspec.pipeline.processor import PreparedRequest, RequestProcessor
from localspec.server.failures import as_api_error, shutting_down
from localspec.server.observer import LoadedModel, ServerLoad

_log = logging.getLogger(__name__)

ReplyJob = Job[PreparedRequest, Step | Finished]
"""Its last delivery is anything but a Step."""


class ReplyWorker(Worker[PreparedRequest, Step | Finished]):
    def __init__(self, pair: Pair, processor: RequestProcessor) -> None:
        model = LoadedModel(pair.target.name, pair.backend, pair.config.ctx, pair.drafter_names)
        super().__init__(model, pair.vocabulary)
        self._pair, self.processor = pair, processor
        self._slots = SlotManager(pair, 0)
        self._scheduler = pair.batch_scheduler(pair.engine.policy)
        self._running: dict[Sequence, tuple[ReplyJob, Engine]] = {}
        self.load = ServerLoad(len(pair.slots))

    def step(self) -> abc.Sequence[PrefillProgress | Step]:
        self._admit_waiting()
        events = self._step() if self._running else []
        self._free_slots()
        return events

    def limit_cache(self, ram: int) -> None:
        self._slots.limit(ram)

    def close(self) -> None:
        super().close()
        for seq in list(self._running):
            self._release(seq).deliver(shutting_down())

    def _admit_waiting(self) -> None:
        for job in (jobs := self._take(self._slots.free)):
            try:
                self._admit(job)
            except Exception as error:  # Only this request fails.
                _log.debug("A request could not be given a slot.", exc_info=True)
                job.deliver(fault(error))
        if jobs:
            self._free_slots()  # A reply may have no room for a single token.

    def _admit(self, job: ReplyJob) -> None:
        prepared = job.asked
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
                self._release(seq).deliver(fault(error))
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

    def _release(self, seq: Sequence) -> ReplyJob:
        job, engine = self._running.pop(seq)
        self._slots.release(engine)
        return job
