"""How fast the held-out replies would have been written, by a replay on the measured costs.

Like the engine's policy, the replay knows only how often each confidence has been right. It
lengthens a draft while the next token is worth its row, and asks the head where lookup is unsure.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LONGEST_DRAFT = 8
_EDGES = (0.15, 0.3, 0.45, 0.6, 0.8, 0.93)
_PRIOR_TRIALS, _SURE = 5, 0.85
_FEEDING = 0.4  # The head reads each new token, for about this share of a call.
_ROUNDS = 3  # The speed sets the price of time, so each replay takes that of the one before.


class Guesses(NamedTuple):
    """The last axis of each array has the replies' tokens. A head's first has a draft's depths."""

    tokens: NDArray[np.int64]
    confidences: NDArray[np.float32]
    are_right: NDArray[np.bool_]


def replayed_speedup(
    step_costs: Sequence[float], lookup: Guesses, head: Guesses | None = None, head_cost: float = 0
) -> float:
    """`step_costs[n]` is that of a step with n draft tokens, and all costs are in plain steps."""
    copy_odds, copy_right = _odds(lookup).tolist(), lookup.are_right.tolist()
    odds, right, hoped = [copy_odds], [copy_right], [0.0] * len(copy_odds)
    if head:
        agrees = head.tokens == lookup.tokens
        own, others = _odds(head, agrees), _odds(lookup, agrees)
        odds = np.maximum(own, others).tolist()
        right = np.where(own >= others, head.are_right, lookup.are_right).tolist()
        hoped = _odds(lookup._replace(are_right=np.array(right[0]))).tolist()
    prices = [  # The next row may be free, or be worth its cost only with those after it.
        min(
            (step_costs[more] - cost) / (more - size) for more in range(size + 1, LONGEST_DRAFT + 1)
        )
        for size, cost in enumerate(step_costs[:LONGEST_DRAFT])
    ]

    def step(place: int, rate: float) -> tuple[int, float]:
        survival, size, accepted, calls = 1.0, 0, 0, 0
        for at, price in zip(range(place, len(hoped)), prices, strict=False):
            chance, is_right = copy_odds[at], copy_right[at]
            gain = survival * hoped[at] - rate * (price + head_cost)
            if head and chance < _SURE and gain > max(0, survival * chance - rate * price):
                depth, calls = min(size, len(odds) - 1), calls + 1
                chance, is_right = odds[depth][at], right[depth][at]
            if (survival := survival * chance) <= rate * price:
                break
            accepted += is_right and accepted == size
            size += 1
        return 1 + accepted, step_costs[size] + (calls + _FEEDING * (1 + accepted)) * head_cost

    rate = 1.0
    for _ in range(_ROUNDS):
        place, cost = 0, 0.0
        while place < len(hoped):
            tokens, steps = step(place, max(rate, 1))
            place, cost = place + tokens, cost + steps
        rate = place / cost
    return max(rate, 1)  # A drafter that does not pay is paused.


def _odds(guesses: Guesses, agrees: NDArray[np.bool_] | bool = False) -> NDArray[np.float64]:
    """Return how often guesses of about that confidence are right, with and without agreement."""
    cells = 2 * np.digitize(guesses.confidences, _EDGES) + agrees
    confidences, are_right = (np.broadcast_to(it, cells.shape).ravel() for it in guesses[1:])
    trials, claimed, hits = (
        np.bincount(cells.ravel(), it) for it in (None, confidences, are_right)
    )
    assumed = _PRIOR_TRIALS * claimed / np.maximum(trials, 1)
    return np.asarray((hits + assumed) / (trials + _PRIOR_TRIALS), np.float64)[cells]
