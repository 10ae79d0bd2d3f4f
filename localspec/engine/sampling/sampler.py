"""Gumbel-max sampling whose noise is a pure function of (seed, position, token id).

The token at a position therefore does not depend on how many rows were scored, or when. A draft
model that adds the same noise to similar logits picks the same token (arXiv 2408.07978).
"""

import math
import secrets
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from localspec.engine.decoder import Logits
from localspec.engine.sampling.grammar import Constraint
from localspec.engine.sampling.params import Sampling
from localspec.errors import LocalspecError

Ids = NDArray[np.intp]

# Noise made from 32 bits lies between -3.2 and 22.9, so a token this far behind cannot win.
_NOISE_SPAN = 26.1
_GREEDY_SHORTLIST = 40  # A greedy proposal's confidence is its share among so many tokens.
_NEAR_TOP = 8.0  # tokens further behind the best hold too little probability to matter
_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # SplitMix64's


def _mix(value: int) -> int:
    for shift, multiplier in _MIXING_ROUNDS:
        value = (value ^ value >> shift) * multiplier & _MASK
    return value ^ value >> 31


def gumbel_noise(seed: int, position: int, ids: Ids) -> NDArray[np.float64]:
    stream = _mix((_mix((seed + _GOLDEN) & _MASK) + position * _GOLDEN) & _MASK)
    bits = ids.astype(np.uint64) * _GOLDEN + stream
    for shift, multiplier in _MIXING_ROUNDS:
        bits ^= bits >> shift
        bits *= multiplier
    uniform = ((bits >> 32) + 0.5) / 2**32
    return np.asarray(-np.log(-np.log(uniform)))


class Sampler:
    """The order is biases, a grammar, penalties, top-k, top-p, min-p and then temperature.

    Each method picks the token that follows `tokens + draft`, from that position's logits.
    """

    def __init__(
        self,
        sampling: Sampling,
        suppressed: Sequence[int] = (),
        bias: Mapping[int, float] | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        self._settings, self.constraint = sampling, constraint
        bias = {**(bias or {}), **dict.fromkeys(suppressed, -math.inf)}
        self._biased = np.array(list(bias), np.intp)
        self._biases = np.array(list(bias.values()), np.float32)
        self._penalises = sampling.repeat_last_n > 0 and bool(
            sampling.repeat_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        )
        self.seed = secrets.randbits(32) if sampling.seed is None else sampling.seed

    def sample(self, logits: Logits, tokens: Sequence[int], draft: Sequence[int] = ()) -> int:
        logits = self._adjust(logits, tokens, draft)
        if self._settings.temperature == 0:
            return _best(logits)
        ids, kept = self._shortlist(logits)
        if kept == 1:
            return int(ids[0])
        return int(ids[self._scores(logits, ids[:kept], len(tokens) + len(draft)).argmax()])

    def propose(
        self, logits: Logits, tokens: Sequence[int], draft: Sequence[int], alternatives: int = 0
    ) -> list[tuple[int, float]]:
        """Return the sample and its nearest alternatives, with their probabilities after noise."""
        logits = self._adjust(logits, tokens, draft)
        ids, kept = self._shortlist(logits)
        if len(ids) == 1:
            return [(int(ids[0]), 1.0)]
        scores = self._scores(logits, ids, len(tokens) + len(draft))
        choice = int(scores[:kept].argmax())
        ranking = (-scores).argsort()[: alternatives + 1].tolist()
        weights = np.exp(scores - scores[ranking[0]])
        total = float(weights.sum())
        places = [choice, *(place for place in ranking if place != choice)][: alternatives + 1]
        return [(int(ids[place]), float(weights[place]) / total) for place in places]

    def margin(self, logits: Logits, position: int) -> float:
        logits = self._adjust(logits, (), ())
        ids, kept = self._shortlist(logits)
        ids = ids[:kept] if kept > 1 else np.argpartition(logits, -2)[-2:]
        second, first = np.sort(self._scores(logits, ids, position))[-2:]
        return float(first - second)

    def _adjust(self, logits: Logits, tokens: Sequence[int], draft: Sequence[int]) -> Logits:
        if not self._penalises and not self._biased.size and not self.constraint:
            return logits
        settings, logits = self._settings, logits.copy()
        logits[self._biased] += self._biases
        if self.constraint:
            self.constraint.mask(logits, tokens, draft)
        if self._penalises:
            window = settings.repeat_last_n
            seen, counts = np.unique([*tokens[-window:], *draft][-window:], return_counts=True)
            values, penalty = logits[seen], settings.repeat_penalty
            values = np.where(values > 0, values / penalty, values * penalty)
            logits[seen] = values - settings.presence_penalty - settings.frequency_penalty * counts
        return logits

    def _scores(self, logits: Logits, ids: Ids, position: int) -> NDArray[np.float64]:
        """A score is logit / T + noise, multiplied through by T so that it holds at T = 0 too."""
        scores = logits[ids].astype(np.float64)
        if temperature := self._settings.temperature:
            scores += temperature * gumbel_noise(self.seed, position, ids)
        return scores

    def _shortlist(self, logits: Logits) -> tuple[Ids, int]:
        """Return the likely tokens, and how many of the first of them may be sampled.

        Thresholds come first, and as few as will do: each is a pass over the vocabulary.
        """
        settings, top = self._settings, float(logits[_best(logits)])
        if settings.temperature == 0:
            return _ranked(logits, top - _NEAR_TOP, _GREEDY_SHORTLIST), 1
        reach = min(_NOISE_SPAN * settings.temperature, 1e30)
        if settings.min_p > 0:
            reach = min(reach, -math.log(settings.min_p))
        if not 0 < settings.top_k < len(logits):
            if settings.top_p >= 1:
                ids = (logits >= top - reach).nonzero()[0]
                return ids, len(ids)
            ids = _ranked(logits, top - reach, len(logits))
            needed = settings.top_p * np.exp(logits - top).sum()
            cut = int(np.exp(logits[ids] - top).cumsum().searchsorted(needed))
            return ids, min(len(ids), cut + 1)

        for depth in (max(_NEAR_TOP, reach), 2 * max(_NEAR_TOP, reach), math.inf):
            ids = _ranked(logits, top - depth, settings.top_k)
            gaps = logits[ids] - top
            kept = int(np.count_nonzero(gaps >= -reach))
            if settings.top_p >= 1 or kept == 1:
                break
            # Top-p is a share of the top k. Those below the threshold seldom move the cut.
            cumulative = np.exp(gaps).cumsum()
            mass, unseen = float(cumulative[-1]), (settings.top_k - len(ids)) * math.exp(-depth)
            cuts = cumulative.searchsorted(
                [settings.top_p * mass, settings.top_p * (mass + unseen)]
            )
            least, most = (min(kept, cut + 1) for cut in cuts.tolist())
            if (kept := least) == most:
                break
        return ids, kept


def _ranked(logits: Logits, threshold: float, count: int) -> Ids:
    """Return up to `count` ids that reach the threshold, the best first and then the lowest."""
    ids = (logits >= threshold).nonzero()[0]
    values = logits[ids]
    if len(ids) > 4 * count:
        ids = ids[values >= np.partition(values, -count)[-count]]
        values = logits[ids]
    return ids[(-values).argsort(kind="stable")[:count]]


def _best(logits: Logits) -> int:
    best = int(logits.argmax())
    if not math.isfinite(logits[best]):
        raise LocalspecError(
            "The model's scores are not finite numbers.",
            "The file may be damaged: fetch it again, or try another quant or --kv-type.",
        )
    return best
