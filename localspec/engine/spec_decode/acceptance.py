"""How often the target accepts a drafter's tokens, by how confident the drafter was."""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul
from typing import Annotated, Self

from msgspec import Meta

from localspec.engine.spec_decode.drafter import DraftToken

Forecast = list[tuple[float, float]]
"""The next proposal falls in a cell: each entry is a cell's (share, probability of acceptance)."""

# The ranges narrow towards 1, where a small error in probability changes the best length most.
_EDGES = (0.3, 0.45, 0.55, 0.7, 0.8, 0.9, 0.97)
_MIDPOINTS = [(low + high) / 2 for low, high in zip((0.1, *_EDGES), (*_EDGES, 1.0), strict=True)]
# Each range of confidence has one cell, and another for the proposals that lookup agrees with.
_CONFIDENCES = _MIDPOINTS * 2
# A new drafter is assumed to be sure about half of the time, so that it gets tried.
_ASSUMED_COUNTS = [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 2.0, 4.0] + [0.0] * len(_MIDPOINTS)

_PRIOR_TRIALS = 10.0  # A cell trusts its own counts over the drafter's claim after so many.
_LONG_MEMORY = 0.999  # Stored counts span about 1,000 proposals, which is several replies.
_SHORT_MEMORY = 0.97  # Recent counts span about 30 tokens, since text changes within a reply.
_LONG_TERM_WEIGHT = 12.0  # The stored mix of cells counts for so many recent proposals.
_SHIFT_RATE = 0.08  # In log-odds for each surprise. About nine in a row halve or double the odds.

Weight = Annotated[float, Meta(ge=0, lt=1e6)]
_CELLS = Meta(min_length=len(_CONFIDENCES), max_length=len(_CONFIDENCES))
StoredCounts = Annotated[list[tuple[Weight, Weight]], _CELLS]


def mean_acceptance(forecast: Forecast) -> float:
    return sum(share * probability for share, probability in forecast)


class Acceptance:
    """This turns a drafter's confidence into the probability that the target accepts its token.

    Long-term counts say what each confidence is worth. Short-term ones say which confidences the
    present text brings, and how much better or worse than usual they have fared in it.
    """

    def __init__(self, counts: Sequence[tuple[float, float]] | None = None) -> None:
        counts = counts or [(0.0, 0.0)] * len(_CONFIDENCES)
        self._hits = [min(hits, trials) for hits, trials in counts]
        self._trials = [trials for _, trials in counts]
        self._recent = [0.0] * len(_CONFIDENCES)
        self._shift = 0.0  # in log-odds
        self._discount: float | None = None

    def probability(self, proposal: DraftToken) -> float:
        """Return the probability of acceptance, given that the tokens before it are accepted."""
        usual = self._usual(_cell(proposal))
        return self._in_this_text(min(usual, proposal.confidence) if proposal.copied else usual)

    def forecast(self) -> Forecast:
        usual = [
            seen + assumed for seen, assumed in zip(self._trials, _ASSUMED_COUNTS, strict=True)
        ]
        scale, total = _LONG_TERM_WEIGHT / sum(usual), _LONG_TERM_WEIGHT + sum(self._recent)
        return [
            ((self._recent[cell] + scale * count) / total, self._in_this_text(self._usual(cell)))
            for cell, count in enumerate(usual)
            if count
        ]

    def record(self, proposal: DraftToken, accepted: bool) -> None:
        self._shift += _SHIFT_RATE * (accepted - self.probability(proposal))
        self.forget_recent(1)
        self._hits[:] = [hits * _LONG_MEMORY for hits in self._hits]
        self._trials[:] = [trials * _LONG_MEMORY for trials in self._trials]
        cell = _cell(proposal)
        self._hits[cell] += accepted
        self._trials[cell] += 1
        self._recent[cell] += 1
        self._discount = None

    def forget_recent(self, tokens: float = math.inf) -> None:
        kept = _SHORT_MEMORY**tokens
        self._recent = [count * kept for count in self._recent]
        self._shift *= kept

    def for_another_text(self) -> Self:
        other = type(self)()
        other._hits, other._trials = self._hits, self._trials
        return other

    def counts(self) -> list[tuple[float, float]]:
        return list(zip(self._hits, self._trials, strict=True))

    def _usual(self, cell: int) -> float:
        if self._discount is None:
            # A cell with few trials leans on its confidence, discounted by how the drafter's
            # claims have fared overall. A useless drafter is then found out in a few proposals.
            claimed = sum(map(mul, self._trials, _CONFIDENCES))
            self._discount = min(1.0, (sum(self._hits) + 2) / (claimed + 2))
        assumed = _PRIOR_TRIALS * self._discount * _CONFIDENCES[cell]
        return (self._hits[cell] + assumed) / (self._trials[cell] + _PRIOR_TRIALS)

    def _in_this_text(self, probability: float) -> float:
        boosted = math.exp(self._shift) * probability
        return boosted / (boosted + 1 - probability)


@dataclass
class AlternativeStats:
    hits: float = 0.0
    claimed: float = 0.0

    def probabilities(self, proposal: DraftToken) -> list[float]:
        discount = min(1.0, (self.hits + 1) / (self.claimed + 1))
        return [discount * confidence for _, confidence in proposal.alternatives]

    def record(self, proposal: DraftToken, produced: int) -> None:
        for token, confidence in proposal.alternatives:
            self.hits = _LONG_MEMORY * self.hits + (token == produced)
            self.claimed = _LONG_MEMORY * self.claimed + confidence


def _cell(proposal: DraftToken) -> int:
    return bisect(_EDGES, proposal.confidence) + proposal.lookup_agrees * len(_MIDPOINTS)
