"""The same reply for the same request, on kernels that round differently for each batch size.

There a reply depends on every batch that led to it. So a request with a seed, or at temperature 0,
gets batches that follow from its tokens and from a fixed table of costs. Neither the clock nor any
earlier request has a say.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import msgspec

from localspec.engine.costs.cost_model import CostModel, FixedCostModel, Timing
from localspec.engine.request import Request
from localspec.engine.sampling.sampler import Sampler
from localspec.engine.spec_decode.adaptive import AdaptivePolicy
from localspec.engine.spec_decode.drafter import Candidate, Draft, Lookup, NeuralDrafter
from localspec.engine.spec_decode.drafter_state import DrafterStats
from localspec.engine.spec_decode.policy import DraftPolicy, FixedPolicy, StepBudget

_CHECKPOINT_STEPS = 0.1  # A checkpoint is assumed to cost this share of a plain step.


class CostTable(NamedTuple):
    """These are the timings of a target and its drafters, as JSON, which never change."""

    target: Any
    drafters: list[Any]

    @classmethod
    def from_json(cls, stored: Any, models: Sequence[NeuralDrafter]) -> Self:
        table: Self = msgspec.convert(stored, cls)
        FixedCostModel.from_json(table.target)  # These two raise if the file is damaged.
        table.with_fixed_costs(models)
        return table

    def with_fixed_costs(self, models: Sequence[NeuralDrafter]) -> list[NeuralDrafter]:
        return [
            model.with_fixed_costs(each) for model, each in zip(models, self.drafters, strict=True)
        ]


class ReproduciblePolicy:
    """It makes a new policy for each request, and gives it the table's times for the clock's."""

    def __init__(
        self,
        length: int | None = 0,
        lookup: Lookup | None = None,
        models: Sequence[NeuralDrafter] = (),
        costs: CostModel | None = None,
        table: CostTable | None = None,
    ) -> None:
        """Without a fixed `length`, it needs a `table`. `costs` only serve the meter here."""
        self._length, self._lookup, self._models, self._table = length, lookup, models, table
        self.costs, self.is_adaptive = costs, length is None
        self._inner: DraftPolicy = FixedPolicy()
        self._heads: list[NeuralDrafter] = []

    def restart(self, reused: int) -> None:
        """Call this before `start`, with the number of tokens that the target's cache keeps."""
        models = self._table.with_fixed_costs(self._models) if self._table else self._models
        for model in models:
            # A draft model's backlog decides whether it is active, so it always starts empty.
            # A head cannot read what the target skips, so it keeps its rows up to the same place.
            model.rewind(reused + 1 if model.reads_states else 0)
        self._heads = [model for model in models if model.reads_states]
        if self._length is not None:
            self._inner = FixedPolicy(self._length, self._lookup, models)
            return
        assert self._table is not None
        stats = {each.name: DrafterStats() for each in (self._lookup, *models) if each}
        costs = FixedCostModel.from_json(self._table.target)
        self._inner = AdaptivePolicy(costs, self._lookup, models, stats)

    def start(self, tokens: Sequence[int], sampler: Sampler, request: Request, cached: int) -> None:
        self._inner.start(tokens, sampler, request, 0)  # What is cached is not its own doing.

    def activate(self, tokens: Sequence[int], budget: StepBudget) -> Sequence[NeuralDrafter]:
        """Every head prefills beside the target, so that a later request can reuse both caches."""
        heads, self._heads = [head for head in self._heads if head.reaches(len(tokens))], []
        return [
            *heads,
            *(each for each in self._inner.activate(tokens, budget) if each not in heads),
        ]

    def draft(self, tokens: Sequence[int], budget: StepBudget) -> Draft:
        return self._inner.draft(tokens, budget)

    def candidates(self, tokens: Sequence[int], budget: StepBudget) -> Sequence[Candidate]:
        return self._inner.candidates(tokens, budget)

    def observe(self, produced: Sequence[int], timing: Timing) -> None:
        if self.costs is not None and timing.num_seqs == 1:
            self.costs.observe(timing.rows, timing.depth, timing.target_seconds)
        if not isinstance(inner := self._inner, AdaptivePolicy):
            return
        target = inner.costs.seconds(timing.rows, timing.depth)
        checkpoint = None
        if timing.checkpoint_seconds is not None:
            checkpoint = _CHECKPOINT_STEPS * inner.costs.seconds(1, timing.depth)
        step = target + inner.propose_seconds + (checkpoint or 0)
        inner.observe(produced, Timing(*timing[:2], target, step, checkpoint, timing.num_seqs))
