"""A target and its drafters, loaded in llama.cpp and joined to an engine."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

from localspec.engine.adaptive import AdaptiveScheduler
from localspec.engine.costs import attention_share_on_cpu
from localspec.engine.crowd import Crowd
from localspec.engine.drafters.base import CostlyDrafter
from localspec.engine.drafters.lookup import LookupDrafter
from localspec.engine.drafters.model import ModelDrafter
from localspec.engine.events import Statistics
from localspec.engine.experience import Experience
from localspec.engine.loading import DraftCache, LoadedHead, LoadedModel, Loader
from localspec.engine.loop import Engine
from localspec.engine.reproducible import ReproducibleScheduler
from localspec.engine.scheduler import FixedScheduler, Scheduler
from localspec.errors import LocalspecError
from localspec.plan.drafting import LOOKUP, Drafting, DraftModel
from localspec.plan.launch import Launch
from localspec.reporting import Reporter
from localspec.runtime import devices

_Drafters = dict[str, Sequence[CostlyDrafter]]  # by key, with one for each slot


class Pair:
    """Use as a context manager: leaving it saves what was measured and frees the models."""

    def __init__(self, launch: Launch, reporter: Reporter, *, recalibrate: bool = False) -> None:
        target, drafting, settings = launch.target, launch.drafting, launch.settings
        self.target = target
        self.settings = settings
        self._reporter = reporter
        self._loader = Loader(launch, reporter)
        self._experience = Experience(target, settings, start_afresh=recalibrate)
        self._drafts: dict[str, LoadedModel | LoadedHead] = {}  # by key
        self._target = self._loader.target()
        self.vocabulary = self._target.model.vocabulary
        self.context, self.slots = self._target.context, self._target.slots
        self.engines = [Engine(slot, self.vocabulary, FixedScheduler()) for slot in self.slots]
        self.engine = self.engines[0]
        self.drafting = Drafting()
        self.drafter_names: tuple[str, ...] = ()
        with ExitStack() as on_failure:
            on_failure.push(self)
            self.use(drafting)
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._experience.save(self._reporter)
        for loaded in (*self._drafts.values(), self._target):
            loaded.close()

    @property
    def backend(self) -> str:
        if self._target.model.on_gpu:
            return " + ".join(devices.gpu_names())
        return f"CPU, {self.settings.threads} thread{'s' * (self.settings.threads != 1)}"

    @property
    def calibration_seconds(self) -> float:
        return self._experience.calibration_seconds

    @property
    def max_draft_tokens(self) -> int:
        return self._loader.max_outputs - 1

    def note_reply(self, statistics: Statistics) -> None:
        is_scheduled = self.drafting.length is None
        self.note_speed(statistics, self.drafter_names if is_scheduled else ())

    def note_speed(
        self, statistics: Statistics, drafters: Sequence[str], plain_rate: float | None = None
    ) -> None:
        """For `fit`. Without a measured `plain_rate`, the reply's own estimate of it counts."""
        self._experience.note_reply(statistics, drafters, plain_rate)

    def use(self, drafting: Drafting) -> None:
        """Switch drafters. The target and its cache stay. One that fails to load is left out."""
        drafters = self._open_drafters(drafting)
        schedulers, self.drafter_names = self._schedule(drafting, drafters)
        for engine, scheduler in zip(self.engines, schedulers, strict=True):
            engine.scheduler = scheduler
        if not self._target.model.is_invariant:
            self._make_reproducible(drafting, drafters)
        self.drafting = drafting
        wanted = {each.key for each in drafting.models if self.drafter_names}
        for unused in self._drafts.keys() - wanted:
            self._drafts.pop(unused).close()
        self._experience.save(self._reporter)

    def schedule(self, drafting: Drafting) -> tuple[list[Scheduler], tuple[str, ...]]:
        """A scheduler for each slot, and the names of drafters that stay until the next `use`."""
        return self._schedule(drafting, self._open_drafters(drafting))

    def _schedule(
        self, drafting: Drafting, drafters: _Drafters
    ) -> tuple[list[Scheduler], tuple[str, ...]]:
        has_lookup = drafting.is_on and drafting.lookup
        names = (*(each[0].name for each in drafters.values()), *[LOOKUP] * has_lookup)
        if not names:
            return [FixedScheduler() for _ in self.slots], names
        experience, schedulers = self._experience, list[Scheduler]()
        costs = experience.costs(self.target, self.slots[0], self._reporter, as_drafter=False)
        keys = dict(zip(names, [*drafters, LOOKUP], strict=False))
        for slot in range(len(self.slots)):
            lookup = LookupDrafter() if has_lookup else None
            models = [each[slot] for each in drafters.values()]
            if drafting.length is None:
                records = {name: experience.record(key, slot) for name, key in keys.items()}
                schedulers.append(AdaptiveScheduler(costs, lookup, models, records))
            else:
                schedulers.append(FixedScheduler(drafting.length, lookup, models, costs))
        return schedulers, names

    def crowd(self, scheduler: Scheduler) -> Crowd:
        """For runs whose schedulers were made together with this one."""
        return Crowd(self.context.decode, self.slots[0], scheduler)

    def rewind_drafts(self, length: int) -> None:
        """Between requests: leave the drafters only so much of what they have read."""
        for loaded in self._drafts.values():
            for cache in loaded.slots:
                cache.rewind(length)

    def draft_caches(self, slot: int) -> list[DraftCache]:
        return [loaded.slots[slot] for loaded in self._drafts.values()]

    def _make_reproducible(self, drafting: Drafting, drafters: _Drafters) -> None:
        costs, table = self.engine.scheduler.costs, None
        if costs and drafting.length is None:
            first = {key: each[0] for key, each in drafters.items()}
            table = self._experience.cost_table(costs, first)
        may_draft = costs and (table or drafting.length)
        for slot, engine in enumerate(self.engines):
            lookup = LookupDrafter() if drafting.lookup else None
            models = [each[slot] for each in drafters.values()]
            engine.reproducible = (
                ReproducibleScheduler(drafting.length, lookup, models, costs, table)
                if may_draft
                else ReproducibleScheduler()
            )

    def _open_drafters(self, drafting: Drafting) -> _Drafters:
        drafters: _Drafters = {}
        for draft in drafting.models if drafting.is_on else ():
            name, taken = draft.model.name, {LOOKUP, *(each[0].name for each in drafters.values())}
            try:
                opened = self._open(draft, f"{name} ({len(taken)})" if name in taken else name)
            except LocalspecError as error:
                self._reporter.notice(f"Going on without the draft {name}. {error}")
            else:
                drafters[draft.key] = opened
        return drafters

    def _open(self, draft: DraftModel, name: str) -> Sequence[CostlyDrafter]:
        """A drafter for each slot."""
        if draft.key not in self._drafts:
            self._drafts[draft.key] = self._loader.draft(draft, self._target)
        if isinstance(loaded := self._drafts[draft.key], LoadedHead):
            for drafter in loaded.slots:  # Only they know what the head's cache holds.
                drafter.name = name
            return loaded.slots
        slots = loaded.slots
        costs = self._experience.costs(draft.model, slots[0], self._reporter, as_drafter=True)
        # A GPU reads full batches faster than those that were timed, which covers attention.
        if not loaded.model.on_gpu:
            costs.attention_share = attention_share_on_cpu(draft.model.shape)
        return [ModelDrafter(name, slot, costs, draft.token_map) for slot in slots]
