"""The same reply for the same request, on kernels that round differently for each batch size.

There a reply depends on every batch that led to it. So a request with a seed, or at temperature 0,
gets batches that follow from its tokens and from a fixed table of costs. Neither the clock nor any
earlier request has a say.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from localspec.engine.adaptive import AdaptiveScheduler
from localspec.engine.costs import FixedCosts, StepCosts
from localspec.engine.drafters.base import CostlyDrafter, Draft, Drafter, Node
from localspec.engine.gate import TrackRecord
from localspec.engine.sampler import Sampler
from localspec.engine.scheduler import FixedScheduler, Room, Scheduler, Timing

_CHECKPOINT_STEPS = 0.1  # A checkpoint is assumed to cost this share of a plain step.


class CostTable(NamedTuple):
    """These are the timings of a target and its drafters, as JSON, which never change."""

    target: Any
    drafters: list[Any]

    @classmethod
    def of(cls, costs: StepCosts, models: Sequence[CostlyDrafter]) -> Self:
        return cls(costs.to_json(), [model.timings() for model in models])

    @classmethod
    def from_json(cls, stored: Any, models: Sequence[CostlyDrafter]) -> Self:
        table = cls(*stored)
        FixedCosts.from_json(table.target)  # These two raise if the file is damaged.
        table.priced(models)
        return table

    def priced(self, models: Sequence[CostlyDrafter]) -> list[CostlyDrafter]:
        return [model.priced(each) for model, each in zip(models, self.drafters, strict=True)]


class ReproducibleScheduler:
    """It wraps a new scheduler for each request, and tells it the table's times for the clock's."""

    def __init__(
        self,
        length: int | None = 0,
        lookup: Drafter | None = None,
        models: Sequence[CostlyDrafter] = (),
        costs: StepCosts | None = None,
        table: CostTable | None = None,
    ) -> None:
        """Without a fixed `length`, it needs a `table`. `costs` only serve the meter here."""
        self._length, self._lookup, self._models, self._table = length, lookup, models, table
        self.costs, self.is_adaptive = costs, length is None
        self._inner: Scheduler = FixedScheduler()
        self._heads: list[CostlyDrafter] = []

    def restart(self, reused: int) -> None:
        """Call this before `start`, with the number of tokens that the target's cache keeps."""
        models = self._table.priced(self._models) if self._table else self._models
        for model in models:
            # A draft model's backlog decides whether it wakes, so it always starts with nothing.
            # A head cannot read what the target skips, so it keeps its rows up to the same place.
            model.rewind(reused + 1 if model.reads_states else 0)
        self._heads = [model for model in models if model.reads_states]
        if self._length is not None:
            self._inner = FixedScheduler(self._length, self._lookup, models)
            return
        assert self._table is not None
        records = {each.name: TrackRecord() for each in (self._lookup, *models) if each}
        costs = FixedCosts.from_json(self._table.target)
        self._inner = AdaptiveScheduler(costs, self._lookup, models, records)

    def start(self, tokens: Sequence[int], sampler: Sampler, prediction: Sequence[int]) -> None:
        self._inner.start(tokens, sampler, prediction)

    def wake(self, tokens: Sequence[int], room: Room) -> Sequence[CostlyDrafter]:
        """Every head reads the prompt beside the target, so that a later request can reuse both."""
        heads, self._heads = [head for head in self._heads if head.reaches(len(tokens))], []
        return [*heads, *(each for each in self._inner.wake(tokens, room) if each not in heads)]

    def draft(self, tokens: Sequence[int], room: Room) -> Draft:
        return self._inner.draft(tokens, room)

    def bid(self, tokens: Sequence[int], room: Room) -> Sequence[Node]:
        return self._inner.bid(tokens, room)

    def observe(self, produced: Sequence[int], timing: Timing) -> None:
        if self.costs is not None and timing.company == 1:
            self.costs.observe(timing.rows, timing.depth, timing.target_seconds)
        if not isinstance(inner := self._inner, AdaptiveScheduler):
            return
        target = inner.costs.seconds(timing.rows, timing.depth)
        checkpoint = None
        if timing.checkpoint_seconds is not None:
            checkpoint = _CHECKPOINT_STEPS * inner.costs.seconds(1, timing.depth)
        step = target + inner.quoted_seconds + (checkpoint or 0)
        inner.observe(produced, Timing(*timing[:2], target, step, checkpoint, timing.company))
