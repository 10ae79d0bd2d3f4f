"""Writing one model's replies: it gives waiting requests their slots, and steps the loop."""

import logging
from collections import abc

from localspec.engine.events import PrefillProgress, RequestEvent, Started, Step
from localspec.engine.loop import Engine, step
from localspec.engine.sequence import Sequence
from localspec.errors import ClosedError
from localspec.llm.jobs import Job, Load, LoadedModel, Worker
from localspec.llm.pair import Pair
from localspec.llm.slot_manager import SlotManager
from localspec.pipeline.processor import PreparedRequest

_log = logging.getLogger(__name__)

ReplyJob = Job[PreparedRequest, RequestEvent]
"""Its last delivery is `Finished`, or an exception."""


class ReplyWorker(Worker[PreparedRequest, RequestEvent]):
    def __init__(self) -> None:
        super().__init__()
        self._running: dict[Sequence, tuple[ReplyJob, Engine]] = {}

    @property
    def model(self) -> LoadedModel:
        pair = self.pair
        return LoadedModel(pair.target.name, pair.backend, pair.config.ctx, pair.drafter_names)

    def step(self) -> abc.Sequence[PrefillProgress | Step]:
        self._admit_waiting()
        events = self._step() if self._running else []
        self._free_slots()
        return events

    def refuse_jobs(self) -> None:
        super().refuse_jobs()
        for seq in list(self._running):
            self._release(seq).deliver(ClosedError())

    def _run_on(self, pair: Pair) -> None:
        self.pair, self.vocabulary = self._resources.enter_context(pair), pair.vocabulary
        self.slots, self.load = SlotManager(pair, 0), Load(len(pair.slots))
        self.is_loaded = True
        self._resources.callback(setattr, self, "is_loaded", False)

    def _admit_waiting(self) -> None:
        self._free_slots()
        for job in (jobs := self._take(self.slots.free)):
            try:
                self._admit(job)
            except Exception as error:  # Only this request fails.
                _log.debug("A request could not be given a slot.", exc_info=True)
                job.deliver(error)
        if jobs:
            self._free_slots()  # A reply may have no room for a single token.

    def _admit(self, job: ReplyJob) -> None:
        prepared = job.asked
        engine = self.slots.acquire(
            prepared.prompt, prepared.request.cache_salt, reuse=prepared.reuse_cache
        )
        try:
            self._running[seq := engine.begin(prepared.prompt, prepared.request)] = job, engine
        except Exception:
            self.slots.release(engine)
            raise
        job.deliver(Started(seq.sampler.seed, seq.statistics, prepared.forgotten))

    def _step(self) -> abc.Sequence[PrefillProgress | Step]:
        try:
            events = step(list(self._running), self.pair.scheduler)
        except Exception as error:  # One batch fails together, but later requests are served.
            _log.debug("A step failed.", exc_info=True)
            for seq in list(self._running):
                seq.target.rewind(0)
                self._release(seq).deliver(error)
            self.pair.rewind_drafts(0)
            return []
        for seq, event in events.items():
            self._running[seq][0].deliver(event)
        return list(events.values())

    def _free_slots(self) -> None:
        """A client learns of its reply's end only when `load` says so too."""
        over = [seq for seq, (job, _) in self._running.items() if seq.is_over or job.cancelled]
        jobs = [self._release(seq) for seq in over]
        slots, cached_bytes = len(self.pair.slots), self.slots.prompt_cache_bytes
        self.load = Load(slots, len(self._running), len(self._waiting), cached_bytes)
        for seq, job in zip(over, jobs, strict=True):
            try:
                job.deliver(seq.finish())
            except Exception as error:
                job.deliver(error)

    def _release(self, seq: Sequence) -> ReplyJob:
        job, engine = self._running.pop(seq)
        self.slots.release(engine)
        return job
