"""Writing one model's replies: it gives waiting requests their slots, and steps the loop."""

import logging
import math
from collections import abc
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

from localspec.engine.decoder import TEMPLATE_SUFFIX_TOKENS, shared_prefix
from localspec.engine.events import PrefillProgress, RequestEvent, Started, Step
from localspec.engine.loop import Engine, step
from localspec.engine.sequence import Sequence
from localspec.errors import ClosedError
from localspec.llm.caches.disk import DiskCache
from localspec.llm.jobs import Job, Load, LoadedModel, Worker
from localspec.llm.pair import Pair, PreloadedHead
from localspec.llm.prompt_keeper import Fetched, PromptKeeper
from localspec.llm.slot_manager import SlotManager, is_worth_a_copy
from localspec.pipeline.processor import PreparedRequest
from localspec.reporting import Reporter
from localspec.store.learned import is_owners

_PREFILL_SECONDS = 0.8  # of a step for which other replies wait
_REPLIES_SHARE = 0.25  # They then get this share of that time to themselves.
_DISK_SECONDS = 0.02  # A worker that only waits for the disk sleeps so long in a step.
_LOOK_AHEAD = 8  # So many jobs beyond the free slots may leave a mark in a prefill.
_log = logging.getLogger(__name__)

ReplyJob = Job[PreparedRequest, RequestEvent]
"""Its last delivery is `Finished`, or an exception."""


class ReplyWorker(Worker[PreparedRequest, RequestEvent]):
    def __init__(self, disk: DiskCache | None) -> None:
        super().__init__()
        self._disk = disk
        self._keeper: PromptKeeper | None = None
        self._running: dict[Sequence, tuple[ReplyJob, Engine]] = {}
        self._prefills_resume = -math.inf
        self._fetching: dict[ReplyJob, Future[Fetched] | None] = {}

    @property
    def model(self) -> LoadedModel:
        pair = self.pair
        gain = self.learner.status.gain if self.learner else None
        return LoadedModel(
            pair.target.name, pair.backend, pair.config.ctx, pair.drafter_names, gain
        )

    def step(self) -> abc.Sequence[PrefillProgress | Step]:
        self._admit_waiting()
        events = self._step() if self._running else []
        self._free_slots()
        if self._keeper:
            self._keeper.after_step(is_busy=bool(self._running or self._waiting))
        if not (self._running or self.has_company):
            wait(filter(None, self._fetching.values()), _DISK_SECONDS, FIRST_COMPLETED)
        return events

    def use_learned(self, head: PreloadedHead | None, reporter: Reporter) -> None:
        """Call this between requests. The target's cached prompts stay."""
        try:
            self.pair.use(self.pair.drafters, head, reporter)
        finally:
            self.slots.forget_drafts()

    def refuse_jobs(self) -> None:
        super().refuse_jobs()
        for seq in list(self._running):
            self._release(seq).deliver(ClosedError())

    def _run_on(self, pair: Pair) -> None:
        self.pair, self.vocabulary = self._resources.enter_context(pair), pair.vocabulary
        self.slots, self.load = SlotManager(pair, 0), Load(len(pair.slots))
        if self._disk:
            self._keeper = PromptKeeper(pair, self._disk)
            self.slots.on_leave = self._keeper.leave
            self._resources.callback(self._keeper.close)
        self.is_loaded = True
        self._resources.callback(setattr, self, "is_loaded", False)

    def _admit_waiting(self) -> None:
        """A job that waits for a prefill or for the disk keeps its turn, and so a free slot."""
        self._free_slots()
        jobs = self._next_jobs((free := self.slots.free) + _LOOK_AHEAD)
        self._fetching = {job: it for job, it in self._fetching.items() if job in jobs}
        for place, job in enumerate(jobs):
            try:
                if self._joins_a_prefill(job.asked) or place >= free or self._awaits_disk(job):
                    continue
                self._admit(job)
            except Exception as error:  # Only this request fails.
                _log.debug("A request could not be given a slot.", exc_info=True)
                job.deliver(error)
            self._take(job)
        if jobs:
            self._free_slots()  # A reply may have no room for a single token.

    def _joins_a_prefill(self, prepared: PreparedRequest) -> bool:
        """Say whether another request is about to read much of this prompt, and mark the place."""
        for seq, (job, _) in self._running.items():
            is_sibling = job.asked.request.cache_salt == prepared.request.cache_salt
            if not (is_sibling and seq.is_prefilling and prepared.reuse_cache):
                continue
            shared = shared_prefix(seq.tokens, prepared.prompt)
            shared = min(
                shared, min(len(seq.tokens), len(prepared.prompt)) - TEMPLATE_SUFFIX_TOKENS
            )
            unread = shared - shared_prefix(seq.target.tokens, seq.tokens)
            if shared not in seq.marks and is_worth_a_copy(unread, shared):
                seq.marks.append(shared)
            if shared in seq.marks and unread > 0:
                return True
        return False

    def _awaits_disk(self, job: ReplyJob) -> bool:
        if self._keeper and job not in self._fetching:
            have = self.slots.most_cached(job.asked.prompt, job.asked.request.cache_salt)
            self._fetching[job] = self._keeper.fetch(job.asked, have)
        return (fetching := self._fetching.get(job)) is not None and not fetching.done()

    def _admit(self, job: ReplyJob) -> None:
        prepared = job.asked
        engine = self.slots.acquire(
            prepared.prompt, prepared.request.cache_salt, reuse=prepared.reuse_cache
        )
        try:
            if self._keeper and (fetching := self._fetching.pop(job, None)):
                self._keeper.restore(engine.target.index, prepared.prompt, fetching.result())
            seq = self._begin(engine, prepared)
            if self._keeper:
                self._keeper.begin(seq, prepared)
        except Exception:
            self.slots.release(engine)
            raise
        self._running[seq] = job, engine
        job.deliver(Started(seq.sampler.seed, seq.statistics, prepared.forgotten))

    def _begin(self, engine: Engine, prepared: PreparedRequest) -> Sequence:
        if not self.learner:
            return engine.begin(prepared.prompt, prepared.request)
        self.learner.pause()
        is_owner = is_owners(prepared.request.cache_salt)
        self.pair.prepare_engine(engine.target.index, for_owner=is_owner)
        seq = engine.begin(prepared.prompt, prepared.request)
        if is_owner and prepared.may_store and prepared.reuse_cache and not prepared.request.images:
            seq.on_reply = partial(self.learner.keep, seq.statistics)
        return seq

    def _step(self) -> abc.Sequence[PrefillProgress | Step]:
        before = self._prefilled_seconds()
        try:
            events = step(list(self._running), self.pair.scheduler, self._prefill_seconds())
        except Exception as error:  # One batch fails together, but later requests are served.
            _log.debug("A step failed.", exc_info=True)
            for seq in list(self._running):
                seq.target.rewind(0)
                self._release(seq).deliver(error)
            self.pair.rewind_drafts(0)
            return []
        if spent := self._prefilled_seconds() - before:
            self._prefills_resume = self.pair.engine.clock() + _REPLIES_SHARE * spent
        for seq, event in events.items():
            self._running[seq][0].deliver(event)
        return list(events.values())

    def _prefill_seconds(self) -> float:
        """Return how long the next step may prefill."""
        if self.has_company or not all(seq.is_prefilling for seq in self._running):
            return _PREFILL_SECONDS if self.pair.engine.clock() >= self._prefills_resume else 0
        return _PREFILL_SECONDS if len(self._running) > 1 else math.inf

    def _prefilled_seconds(self) -> float:
        return sum(slot.prefill_time.seconds for slot in self.pair.slots)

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
        if self._keeper:
            self._keeper.end(seq, job.asked)
        return job
