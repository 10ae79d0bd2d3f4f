"""What a batch costs on a target whose recurrent state a wrong guess would spoil.

Up to `free_rows`, llama.cpp keeps a snapshot for each row. A longer batch needs a checkpoint first.
A wrong guess then restores it, and the target owes the tokens that were right.
"""

from collections.abc import Mapping
from typing import NamedTuple

from localspec.engine.costs import StepCosts
from localspec.engine.scheduler import Room

MAX_OWED = 8  # tokens that ride along with the next batch. Each setback in a row adds to them.

_COPY_RATE = 0.3
_COPY_MEMORY = 0.995  # kept a step without one, so that a stall does not rule them out for good


class Prices(NamedTuple):
    """In seconds, by rows, not counting those that are owed."""

    batches: Mapping[int, float]
    setbacks: Mapping[int, float]
    """What a wrong guess adds, for the batches that need a checkpoint."""


class RollbackCosts:
    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs
        self._copy_seconds = 0.0

    def observe(self, checkpoint_seconds: float | None) -> None:
        if checkpoint_seconds is None:
            self._copy_seconds *= _COPY_MEMORY
        else:
            self._copy_seconds += _COPY_RATE * (checkpoint_seconds - self._copy_seconds)

    def prices(self, depth: int, room: Room) -> Prices:
        table, owed = self._costs.table(depth), room.owed
        if not owed and room.free_rows >= room.rows:
            return Prices(table, {})
        sizes = range(1, max(owed + 1, min(owed + room.rows, max(table))) + 1)
        seconds = dict(zip(sizes, self._costs.curve(sizes, depth), strict=True))
        batches, setbacks, debts = {1: seconds[owed + 1]}, {}, 0.0
        for size in sizes[owed + 1 :]:
            rows = size - owed
            # The draft may fail at any place. A batch of `size` leaves at most `size - 1` owed.
            debts += seconds[size] - seconds[1] if size - 1 <= MAX_OWED else seconds[size - 1]
            batches[rows] = seconds[size]
            if size > room.free_rows:
                batches[rows] += 0 if owed else self._copy_seconds
                setbacks[rows] = self._copy_seconds + max(0.0, debts) / (rows - 1)
        return Prices(batches, setbacks)
