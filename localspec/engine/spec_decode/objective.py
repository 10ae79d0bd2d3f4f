"""The objective that decides how many draft tokens a step verifies.

The goal is the most tokens per second over the whole reply. Time spent on this step could have
produced tokens at the recent rate, so each step maximises its expected tokens less that amount:

    value(k) = 1 + p1 + p1·p2 + ... + p1···pk - rate × seconds(k + 1 rows)

Here k is the draft length, and pi is the probability that draft token i is accepted once those
before it are. The 1 is the target's own token. `rate` comes from `SpeedupTracker`, and `seconds`
from `CostModel`.

For example, let p be 0.8, 0.5 and 0.3, let 1 to 4 rows take 10, 11, 13 and 15 ms, and let the rate
be 150 tokens a second. Two draft tokens are verified, because that length has the highest value:

    k                  0      1      2      3
    expected tokens    1      1.8    2.2    2.32
    rate × seconds     1.5    1.65   1.95   2.25
    value             -0.5    0.15   0.25   0.07

Five things refine the formula. A change of shape has its price, from costs/shapes.py. A batch is
padded where a larger one takes less time. A branch adds a row and the probability that it is
accepted. A rollback to a checkpoint adds its time, weighted by the probability of a rejection. A
token that a model has yet to propose adds that model's time.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from localspec.engine.spec_decode.acceptance import Forecast, mean_acceptance
from localspec.engine.spec_decode.drafter import ProposeCost
from localspec.engine.spec_decode.policy import StepBudget
from localspec.engine.spec_decode.rollback import VerifyCost

# A proposal is valued by at most so many later ones. Few drafts survive further, and this bounds
# the policy's own time.
_LOOKAHEAD = 7


class DraftEstimate(NamedTuple):
    """A draft has `length` tokens, and it is best to verify its first `best_length`."""

    length: int
    survival: float
    """This is the probability that all `length` tokens are accepted."""
    expected: float
    """Verifying all of them yields so many tokens on average, the target's own included."""
    best_length: int
    best_rows: int
    value: float
    branches: tuple[float, ...] = ()
    """Each of the likeliest branches is accepted with this probability."""


class DraftObjective:
    def __init__(self, verify_cost: VerifyCost, rate: float, budget: StepBudget) -> None:
        seconds_by_rows, rollbacks, holds_shape = verify_cost
        self._rate, self.budget = rate, budget
        # For each draft length, these hold the cheapest batch, padded or not, and rate × its time.
        self._rows: list[int] = []
        self._costs: list[float] = []
        cheapest, seconds = 0, math.inf
        for rows in range(min(budget.rows, max(seconds_by_rows)), 0, -1):
            # Padding is always rolled back.
            may_pad = (rows > 1 or holds_shape) and cheapest not in rollbacks
            if rows in seconds_by_rows and (seconds_by_rows[rows] <= seconds or not may_pad):
                cheapest, seconds = rows, seconds_by_rows[rows]
            if cheapest:
                self._rows.append(cheapest)
                self._costs.append(rate * seconds)
        self._rows.reverse()
        self._costs.reverse()
        self._rollbacks = [rate * rollbacks.get(rows, 0.0) for rows in self._rows]
        self.max_draft_length = min(len(self._rows), budget.max_new_tokens) - 1
        self.plain = DraftEstimate(0, 1.0, 1.0, 0, self._rows[0], 1.0 - self._costs[0])

    def extended(
        self,
        estimate: DraftEstimate,
        probabilities: Iterable[float],
        alternatives: Iterable[float] = (),
    ) -> DraftEstimate:
        """Add tokens that are already proposed. `alternatives` could replace the first of them."""
        length, survival, expected, best_length, best_rows, value, branches = estimate
        if alternatives:
            candidates = (*branches, *(survival * probability for probability in alternatives))
            branches = tuple(sorted(candidates, reverse=True)[: self.budget.branches])
        gains = list(accumulate(branches, initial=0.0))
        for probability in probabilities:
            length, survival = length + 1, survival * probability
            expected += survival
            cost, rows = self._cheapest(length, gains)
            cost += (1 - survival) * self._rollbacks[length]
            if expected - cost > value:
                best_length, best_rows, value = length, rows, expected - cost
        return DraftEstimate(length, survival, expected, best_length, best_rows, value, branches)

    def best_rows(self, probabilities: Sequence[float]) -> int:
        """Return the size of the best batch for candidates that are sorted, the likeliest first."""
        value, rows, expected = self.plain.value, self.plain.best_rows, 1.0
        for count, probability in enumerate(probabilities[: len(self._rows) - 1], 1):
            expected += probability
            cost = self._costs[count] + (1 - probability) * self._rollbacks[count]
            if expected - cost > value:
                value, rows = expected - cost, self._rows[count]
        return rows

    def of_proposing(self, estimate: DraftEstimate, forecast: Forecast, cost: ProposeCost) -> float:
        """Return the expected value of one more token from a model, and of any that it leads to."""
        lengths = range(estimate.length + 1, self.max_draft_length + 1)
        lengths = lengths[: min(_LOOKAHEAD, cost.max_tokens)]
        if not lengths:
            return -math.inf
        gains = list(accumulate(estimate.branches, initial=0.0))
        each_later, usual = self._rate * cost.later_seconds, mean_acceptance(forecast)
        # At each length, the value is a line in the probability that the next token is accepted.
        lines, gained = [], 0.0
        for later, length in enumerate(lengths):
            survival, rollback = estimate.survival * usual**later, self._rollbacks[length]
            gained += survival
            spent = later * each_later + self._cheapest(length, gains)[0] + rollback
            lines.append((gained + survival * rollback, estimate.expected - spent))
        total = 0.0
        for share, probability in forecast:
            best = estimate.value
            for slope, intercept in lines:
                if (value := slope * probability + intercept) > best:
                    best = value
            total += share * best
        return total - self._rate * cost.first_seconds

    def _cheapest(self, length: int, gains: list[float]) -> tuple[float, int]:
        """Return the cost and rows of the best batch for a length, net of its branches' gains."""
        cost, count = self._costs[length], 0
        for branches in range(1, min(len(gains), len(self._costs) - length)):
            if (net := self._costs[length + branches] - gains[branches]) < cost:
                cost, count = net, branches
        return cost, self._rows[length + count]
