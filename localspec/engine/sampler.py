"""Gumbel-max sampling whose noise is a pure function of (seed, position, token id).

The token at a position therefore does not depend on how many rows were scored, or when. A draft
model that adds the same noise to similar logits picks the same token (arXiv 2408.07978).
"""

import math
import secrets
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from localspec.engine.decoder import Logits
from localspec.engine.request import Sampling
from localspec.errors import LocalspecError

Ids = NDArray[np.intp]

# Noise made from 32 bits lies between -3.2 and 22.9, so a token this far behind cannot win.
_NOISE_SPAN = 26.1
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
    bits = ids.astype(np.uint64) * np.uint64(_GOLDEN) + np.uint64(stream)
    for shift, multiplier in _MIXING_ROUNDS:
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(multiplier)
    uniform = ((bits >> np.uint64(32)) + 0.5) / 2**32
    return np.asarray(-np.log(-np.log(uniform)))


class Sampler:
    """Applies penalties, top-k, top-p, min-p and then temperature, in llama.cpp's order.

    Each method picks the token that follows `tokens + draft`, from that position's logits.
    """

    def __init__(self, sampling: Sampling, suppressed: Sequence[int] = ()) -> None:
        self._settings = sampling
        self._suppressed = np.array(suppressed, np.intp)
        self._penalises = sampling.repeat_last_n > 0 and bool(
            sampling.repeat_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        )
        self.seed = secrets.randbits(32) if sampling.seed is None else sampling.seed

    def sample(self, logits: Logits, tokens: Sequence[int], draft: Sequence[int] = ()) -> int:
        return self._pick(self._adjust(logits, tokens, draft), len(tokens) + len(draft))

    def guess(
        self, logits: Logits, tokens: Sequence[int], draft: Sequence[int]
    ) -> tuple[int, float]:
        """The sample, and from 0 to 1 how clearly it beat its rivals, noise included."""
        logits, position = self._adjust(logits, tokens, draft), len(tokens) + len(draft)
        token = self._pick(logits, position)
        rivals = np.flatnonzero(logits >= logits[token] - _NEAR_TOP)
        scores = self._scores(logits, rivals, position)
        weights = np.exp(scores - scores.max())
        return token, float(weights[np.searchsorted(rivals, token)] / weights.sum())

    def _adjust(self, logits: Logits, tokens: Sequence[int], draft: Sequence[int]) -> Logits:
        if not self._penalises and not self._suppressed.size:
            return logits
        settings, logits = self._settings, logits.copy()
        logits[self._suppressed] = -np.inf
        if self._penalises:
            window = settings.repeat_last_n
            seen, counts = np.unique([*tokens[-window:], *draft][-window:], return_counts=True)
            values, penalty = logits[seen], settings.repeat_penalty
            values = np.where(values > 0, values / penalty, values * penalty)
            logits[seen] = values - settings.presence_penalty - settings.frequency_penalty * counts
        return logits

    def _pick(self, logits: Logits, position: int) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise LocalspecError(
                "The model's scores are not finite numbers.",
                "The file may be damaged: fetch it again, or try another quant or --kv-type.",
            )
        if self._settings.temperature == 0:
            return best
        candidates = self._truncate(logits, float(logits[best]))
        if len(candidates) == 1:
            return best
        return int(candidates[self._scores(logits, candidates, position).argmax()])

    def _scores(self, logits: Logits, ids: Ids, position: int) -> NDArray[np.float64]:
        """logit / T + noise, multiplied through by T so that it holds at T = 0 too."""
        scores = logits[ids].astype(np.float64)
        if temperature := self._settings.temperature:
            scores += temperature * gumbel_noise(self.seed, position, ids)
        return scores

    def _truncate(self, logits: Logits, top: float) -> Ids:
        """The tokens that may be sampled. Thresholds come first: sorting a vocabulary is slow."""
        settings = self._settings
        reach = min(_NOISE_SPAN * settings.temperature, 1e30)
        if settings.min_p > 0:
            reach = min(reach, -math.log(settings.min_p))
        if 0 < settings.top_k < len(logits):
            ids = _top_k(logits, top, settings.top_k)
            mass = np.exp(logits[ids] - top).sum()
        else:
            ids = np.flatnonzero(logits >= top - reach)
            if settings.top_p >= 1:
                return ids
            ids, mass = _by_rank(logits, ids), np.exp(logits - top).sum()
        if settings.top_p < 1:
            cumulative = np.exp(logits[ids] - top).cumsum()
            ids = ids[: np.searchsorted(cumulative, settings.top_p * mass) + 1]
        return ids[logits[ids] >= top - reach]


def _by_rank(logits: Logits, ids: Ids) -> Ids:
    return ids[np.argsort(-logits[ids], kind="stable")]


def _top_k(logits: Logits, top: float, count: int) -> Ids:
    for reach in (_NEAR_TOP, 2 * _NEAR_TOP, 4 * _NEAR_TOP, math.inf):
        ids = np.flatnonzero(logits >= top - reach)
        if len(ids) >= count:
            break
    values = logits[ids]
    return _by_rank(logits, ids[values >= np.partition(values, -count)[-count]])[:count]
