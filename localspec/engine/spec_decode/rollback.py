"""The cost of verifying a draft on a target with recurrent state, which a rejection would spoil.

Up to `max_rollback_rows`, llama.cpp keeps a snapshot for each row. A longer batch needs a
checkpoint first. A rejection then restores it, and the accepted tokens must be replayed.
"""

from collections.abc import Mapping
from typing import NamedTuple

from localspec.engine.costs.cost_model import CostModel
from localspec.engine.spec_decode.policy import StepBudget

# Up to so many replayed tokens join the next batch, where a few more rows are cheap.
MAX_REPLAY_TOKENS = 8
_COPY_RATE = 0.3  # Checkpoints are rare, so each one moves the estimate a long way.
_COPY_MEMORY = 0.995  # The estimate fades, so that one stall does not rule them out for good.


class VerifyCost(NamedTuple):
    """Both tables give seconds by rows, without the rows of replayed tokens."""

    batches: Mapping[int, float]
    rollbacks: Mapping[int, float]
    """A rejection adds this much to a batch that needs a checkpoint."""
    holds_shape: bool = False
    """A change of shape is priced in, so that even a step with no draft may be padded."""


class RollbackCosts:
    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self._copy_seconds = 0.0

    def observe(self, checkpoint_seconds: float | None) -> None:
        if checkpoint_seconds is None:
            self._copy_seconds *= _COPY_MEMORY
        else:
            self._copy_seconds += _COPY_RATE * (checkpoint_seconds - self._copy_seconds)

    def verify_cost(self, depth: int, budget: StepBudget) -> VerifyCost:
        table, replay = self._costs.table(depth), budget.num_replay_tokens
        if not replay and budget.max_rollback_rows >= budget.rows:
            return VerifyCost(table, {})
        sizes = range(1, max(replay + 1, min(replay + budget.rows, max(table))) + 1)
        seconds = dict(zip(sizes, self._costs.curve(sizes, depth), strict=True))
        batches, rollbacks, replay_seconds = {1: seconds[replay + 1]}, {}, 0.0
        for size in sizes[replay + 1 :]:
            rows = size - replay
            # The draft may fail at any place, and leave up to `size - 1` tokens to replay.
            joins_next = size - 1 <= MAX_REPLAY_TOKENS
            replay_seconds += seconds[size] - seconds[1] if joins_next else seconds[size - 1]
            batches[rows] = seconds[size]
            if size > budget.max_rollback_rows:
                batches[rows] += 0 if replay else self._copy_seconds
                rollbacks[rows] = self._copy_seconds + max(0.0, replay_seconds) / (rows - 1)
        return VerifyCost(batches, rollbacks)
