"""Top-k, top-p and min-p over a row of logits, without sorting the vocabulary.

Only the head, a few hundred of the likeliest tokens, is ranked. Where the settings let more tokens
through, the few of those whose noise beats the head's winner are checked one by one.
"""

import math
from bisect import bisect_left
from functools import cached_property

import numpy as np

from localspec.engine.decoder import Logits
from localspec.engine.sampling.noise import LEAST_NOISE, MOST_NOISE, Ids, Noise
from localspec.engine.sampling.params import Sampling
from localspec.errors import LocalspecError

_HEAD, _LONGEST_HEAD = 256, 2048  # tokens, without a top-k and with one
_WEIGHTLESS = 30.0  # Tokens so far behind the best add nothing to a sum of float32.
_GROUP = 64
NEAR_TOP = 8.0  # Tokens further behind the best hold too little probability for a drafter.


class Truncation:
    """The first `kept` tokens of `head` may be sampled. If it `has_tail`, so may some beyond it."""

    def __init__(self, logits: Logits, settings: Sampling) -> None:
        self._logits, self._settings = logits, settings
        self._top_k = settings.top_k if 0 < settings.top_k < len(logits) else len(logits)
        # Further behind than this, a token cannot win or min-p drops it.
        reach = min((MOST_NOISE - LEAST_NOISE) * settings.temperature, 1e30)
        self._reach = min(reach, -math.log(settings.min_p)) if settings.min_p > 0 else reach
        count = self._top_k if self._top_k <= _LONGEST_HEAD else _HEAD
        self.head = likeliest(
            logits, count, max(self._reach, _WEIGHTLESS if settings.top_p < 1 else NEAR_TOP)
        )
        is_whole = len(self.head) < count or count == self._top_k
        self._top = float(logits[self.head[0]])
        gaps = logits[self.head] - self._top
        self.kept = int(np.count_nonzero(gaps >= -self._reach))
        if settings.top_p < 1 and self.kept > 1:
            cumulative = np.exp(gaps).cumsum()
            mass = float(cumulative[-1]) if is_whole else self._mass
            self.kept = min(self.kept, int(cumulative.searchsorted(settings.top_p * mass)) + 1)
        self.has_tail = not is_whole and self.kept == len(self.head)

    def tail_winner(self, noise: Noise, score: float) -> int | None:
        """Return the token beyond the head that may be sampled and most exceeds this score."""
        logits, settings = self._logits, self._settings
        temperature, floor = settings.temperature, self._top - self._reach
        least = max(floor, score - MOST_NOISE * temperature - 1e-3)
        if settings.top_p < 1:  # All that top-p drops could not weigh less than its last token.
            last_weight = 0.5 * (1 - settings.top_p) * self._mass / len(logits)
            least = max(least, self._top + math.log(last_weight))
        ids = noise.above((score - float(logits[self.head[-1]])) / temperature, logits >= least)
        scores = logits[ids] + temperature * noise.of(ids)
        rivals = ids[scores > score][(-scores[scores > score]).argsort(kind="stable")]
        # Only a rival that ranks ahead of all that outscore it can win, once those are dropped.
        ranks = np.lexsort((rivals, -logits[rivals])).argsort()
        front = rivals[ranks == np.minimum.accumulate(ranks)].tolist()
        first = bisect_left(front, True, key=self._is_kept)
        return front[first] if first < len(front) else None

    def _is_kept(self, token: int) -> bool:
        logits, top_p = self._logits, self._settings.top_p
        if top_p >= 1 and self._top_k == len(logits):
            return True
        is_ahead = np.concatenate([logits[:token] >= logits[token], logits[token:] > logits[token]])
        if np.count_nonzero(is_ahead) >= self._top_k:
            return False
        return top_p >= 1 or float(np.einsum("i,i", self._weights, is_ahead)) < top_p * self._mass

    @cached_property
    def _weights(self) -> Logits:
        weights: Logits = self._logits - np.float32(self._top)
        return np.exp(weights, out=weights)

    @cached_property
    def _mass(self) -> float:
        """Top-p is a share of the top k."""
        weights, count = self._weights, self._top_k
        return float(
            (np.partition(weights, -count)[-count:] if count < len(weights) else weights).sum()
        )


def likeliest(logits: Logits, count: int, depth: float) -> Ids:
    """Return up to `count` ids within `depth` of the best, the best first and then the lowest.

    One pass finds the maximum of each group of logits. Only the best groups are read again.
    """
    width = len(logits) // _GROUP
    groups, rest = logits[: _GROUP * width].reshape(_GROUP, width), logits[_GROUP * width :]
    maxima = np.concatenate([groups.max(axis=0), rest])
    threshold = checked_score(float(maxima.max())) - depth
    if np.count_nonzero(maxima >= threshold) > count:
        threshold = float(np.partition(maxima, -count)[-count])
    columns = (maxima[:width] >= threshold).nonzero()[0]
    rows, places = np.divmod(
        (groups[:, columns] >= threshold).ravel().nonzero()[0], max(1, len(columns))
    )
    ids = np.concatenate(
        [rows * width + columns[places], groups.size + (rest >= threshold).nonzero()[0]]
    )
    best: Ids = ids[(-logits[ids]).argsort(kind="stable")[:count]]
    return best


def checked_score(best: float) -> float:
    if not math.isfinite(best):
        raise LocalspecError(
            "The model's scores are not finite numbers.",
            "If `localspec doctor --self-test` passes, try another quant or --kv-type.",
        )
    return best
