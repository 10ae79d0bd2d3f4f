"""What a draft is worth. The unit is tokens: those expected, less the price of the time spent.

Time is priced at the rate at which tokens are being produced. Maximising this difference at
each step maximises tokens per second over all of them.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from localspec.engine.acceptance import Outlook, mean_acceptance

_LOOKAHEAD = 7  # guesses


class Prospect(NamedTuple):
    """A draft of `length` guesses, of which it is best to send the first `best_length`."""

    length: int
    survival: float
    """The probability that all of them are accepted."""
    expected: float
    """Tokens from sending all of them, the target's own included."""
    best_length: int
    value: float


class Payoff:
    def __init__(
        self, seconds_by_rows: Mapping[int, float], rate: float, max_guesses: int, max_rows: int
    ) -> None:
        self._rate = rate
        # For each draft length, the cheapest batch that holds it, which may be a padded one.
        self._rows: list[int] = []
        self._prices: list[float] = []
        cheapest, seconds = 0, math.inf
        for rows in range(min(max_rows, max(seconds_by_rows)), 0, -1):
            if seconds_by_rows.get(rows, math.inf) <= seconds:
                cheapest, seconds = rows, seconds_by_rows.get(rows, math.inf)
            if seconds < math.inf and rows <= max_guesses + 1:
                self._rows.insert(0, cheapest)
                self._prices.insert(0, rate * seconds)
        self.max_guesses = len(self._rows) - 1
        self.plain = Prospect(0, 1.0, 1.0, 0, 1.0 - self._prices[0])

    def rows(self, prospect: Prospect) -> int:
        """The batch to send. An empty draft is never padded."""
        return self._rows[prospect.best_length] if prospect.best_length else 1

    def extended(self, prospect: Prospect, probabilities: Iterable[float]) -> Prospect:
        """With guesses that are already made."""
        length, survival, expected, best_length, value = prospect
        for probability in probabilities:
            length, survival = length + 1, survival * probability
            expected += survival
            if expected - self._prices[length] > value:
                best_length, value = length, expected - self._prices[length]
        return Prospect(length, survival, expected, best_length, value)

    def of_asking(self, prospect: Prospect, outlook: Outlook, guess_seconds: float) -> float:
        """The value of paying for one more guess, and for further ones if it is promising."""
        prices = self._prices[prospect.length + 1 :][:_LOOKAHEAD]
        if not prices:
            return -math.inf
        fee = self._rate * guess_seconds
        usual = mean_acceptance(outlook)
        total = 0.0
        for share, probability in outlook:
            survival = prospect.survival * probability
            best, expected = prospect.value, prospect.expected + survival
            for price in prices:
                best = max(best, expected - price)
                survival *= usual
                expected += survival - fee
            total += share * best
        return total - fee
