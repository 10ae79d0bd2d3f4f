"""What a draft is worth. The unit is tokens: those expected, less the price of the time spent.

Time is priced at the rate at which tokens are being produced. Maximising this difference at
each step maximises tokens per second over all of them.
"""

import math
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from localspec.engine.acceptance import Outlook, mean_acceptance
from localspec.engine.drafters.base import Quote
from localspec.engine.rollback import Prices
from localspec.engine.scheduler import Room

_LOOKAHEAD = 7  # guesses


class Prospect(NamedTuple):
    """A draft of `length` guesses, of which it is best to send the first `best_length`."""

    length: int
    survival: float
    """The probability that all of them are accepted."""
    expected: float
    """Tokens from sending all of them, the target's own included."""
    best_length: int
    best_rows: int
    value: float
    branches: tuple[float, ...] = ()
    """The probability that the reply takes each of the likeliest second choices, in order."""


class Payoff:
    def __init__(self, prices: Prices, rate: float, room: Room) -> None:
        seconds_by_rows, setbacks = prices
        self._rate, self._max_branches = rate, room.branches
        # For each number of drafted tokens, the cheapest batch that holds them, padded or not.
        self._rows: list[int] = []
        self._prices: list[float] = []
        cheapest, seconds = 0, math.inf
        for rows in range(min(room.rows, max(seconds_by_rows)), 0, -1):
            may_pad = rows > 1 and cheapest not in setbacks  # Padding is always taken back.
            if rows in seconds_by_rows and (seconds_by_rows[rows] <= seconds or not may_pad):
                cheapest, seconds = rows, seconds_by_rows[rows]
            if cheapest:
                self._rows.append(cheapest)
                self._prices.append(rate * seconds)
        self._rows.reverse()
        self._prices.reverse()
        self._penalties = [rate * setbacks.get(rows, 0.0) for rows in self._rows]
        """Paid unless every guess is right."""
        self.max_guesses = min(len(self._rows), room.tokens) - 1
        self.plain = Prospect(0, 1.0, 1.0, 0, 1, 1.0 - self._prices[0])

    def extended(
        self, prospect: Prospect, probabilities: Iterable[float], rivals: Iterable[float] = ()
    ) -> Prospect:
        """With guesses that are already made. `rivals` are second choices for the first."""
        length, survival, expected, best_length, best_rows, value, branches = prospect
        if rivals:
            candidates = (*branches, *(survival * probability for probability in rivals))
            branches = tuple(sorted(candidates, reverse=True)[: self._max_branches])
        gains = list(accumulate(branches, initial=0.0))
        for probability in probabilities:
            length, survival = length + 1, survival * probability
            expected += survival
            price, rows = self._cheapest(length, gains)
            price += (1 - survival) * self._penalties[length]
            if expected - price > value:
                best_length, best_rows, value = length, rows, expected - price
        return Prospect(length, survival, expected, best_length, best_rows, value, branches)

    def of_asking(self, prospect: Prospect, outlook: Outlook, quote: Quote) -> float:
        """The value of paying for one more guess, and for further ones if it is promising."""
        lengths = range(prospect.length + 1, self.max_guesses + 1)
        lengths = lengths[: min(_LOOKAHEAD, quote.guesses)]
        if not lengths:
            return -math.inf
        gains = list(accumulate(prospect.branches, initial=0.0))
        fee, usual = self._rate * quote.later_seconds, mean_acceptance(outlook)
        # At each length, the value is a line in the probability that the next guess is right.
        lines, gained = [], 0.0
        for later, length in enumerate(lengths):
            survival, penalty = prospect.survival * usual**later, self._penalties[length]
            gained += survival
            price = later * fee + self._cheapest(length, gains)[0] + penalty
            lines.append((gained + survival * penalty, prospect.expected - price))
        total = 0.0
        for share, probability in outlook:
            best = prospect.value
            for slope, intercept in lines:
                if (value := slope * probability + intercept) > best:
                    best = value
            total += share * best
        return total - self._rate * quote.first_seconds

    def _cheapest(self, length: int, gains: list[float]) -> tuple[float, int]:
        """(price, rows) of the best batch for `length` guesses, net of its branches' gains."""
        price, count = self._prices[length], 0
        for branches in range(1, min(len(gains), len(self._prices) - length)):
            if (net := self._prices[length + branches] - gains[branches]) < price:
                price, count = net, branches
        return price, self._rows[length + count]
