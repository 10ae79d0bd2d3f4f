"""How fast a head would have written the held-out replies, by a replay on the measured costs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from localspec.train.head.dimensions import DEPTH

LONGEST_COPY = 8
Runs = NDArray[np.int64]
"""For each token of the replies, this has how many tokens of a draft that began there are right."""


def runs_of(hits: Sequence[bool]) -> Runs:
    """Lookup goes on copying for as long as each of its next tokens is right."""
    runs = np.zeros(len(hits) + 1, np.int64)
    for place in reversed(range(len(hits))):
        runs[place] = hits[place] * min(runs[place + 1] + 1, LONGEST_COPY)
    return runs[:-1]


def replayed_speedup(
    lookup: Runs, step_costs: Sequence[float], head: Runs | None = None, head_cost: float = 0.0
) -> float:
    """Compare with plain decoding, at the best of the head's fixed draft lengths.

    `step_costs[n]` is that of a step with n draft tokens, and all costs are in plain steps. Lookup
    takes a step if its draft is the longer, and is taken to offer one token too many.
    """

    def at_length(length: int) -> float:
        place, cost = 0, 0.0
        while place < len(lookup):
            accepted = 0 if head is None else min(head[place], length)
            if lookup[place] > length:
                accepted = lookup[place]
                cost += step_costs[min(accepted + 1, LONGEST_COPY)]
            else:
                cost += step_costs[length] + length * head_cost
            place += 1 + accepted
        return float(place / cost)

    return max(map(at_length, range(1 if head is None else DEPTH + 1)))
