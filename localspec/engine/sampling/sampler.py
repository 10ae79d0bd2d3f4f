"""Gumbel-max sampling whose noise is a pure function of (seed, position, token id).

The token at a position therefore does not depend on how many rows were scored, or when. A draft
model that adds the same noise to similar logits picks the same token (arXiv 2408.07978).
"""

import math
import secrets
from array import array
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from localspec.engine.decoder import Logits
from localspec.engine.sampling.grammar import Constraint
from localspec.engine.sampling.noise import Ids, Noise
from localspec.engine.sampling.params import Sampling
from localspec.engine.sampling.truncation import NEAR_TOP, Truncation, checked_score, likeliest
from localspec.runtime.image_tokens import FIRST_IMAGE_TOKEN

_GREEDY_SHORTLIST = 40  # A greedy proposal's confidence is its share among so many tokens.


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
        self._text = array("i")
        self.seed = secrets.randbits(32) if sampling.seed is None else sampling.seed

    def sample(self, logits: Logits, tokens: Sequence[int], draft: Sequence[int] = ()) -> int:
        if (constraint := self.constraint) and constraint.is_lenient:
            token = self._sample(
                self._adjust(logits, tokens, draft, None), len(tokens) + len(draft)
            )
            if constraint.allows(tokens, draft, token):
                return token
        return self._sample(
            self._adjust(logits, tokens, draft, constraint), len(tokens) + len(draft)
        )

    def propose(
        self, logits: Logits, tokens: Sequence[int], draft: Sequence[int], alternatives: int = 0
    ) -> list[tuple[int, float]]:
        """Return the sample and its nearest alternatives, with their probabilities after noise."""
        position = len(tokens) + len(draft)
        if (constraint := self.constraint) and constraint.is_lenient:
            found = self._propose(self._adjust(logits, tokens, draft, None), position, alternatives)
            if constraint.allows(tokens, draft, found[0][0]):
                return found
        return self._propose(
            self._adjust(logits, tokens, draft, constraint), position, alternatives
        )

    def margin(self, logits: Logits, position: int) -> float:
        logits = self._adjust(logits, (), (), self.constraint)
        ids, kept = self._shortlist(logits, position)
        ids = ids[:kept] if kept > 1 else np.argpartition(logits, -2)[-2:]
        second, first = np.sort(self._scores(logits, ids, position))[-2:]
        return float(first - second)

    def _sample(self, logits: Logits, position: int) -> int:
        if self._settings.temperature == 0:
            best = int(logits.argmax())
            checked_score(logits[best])
            return best
        ids, kept = self._shortlist(logits, position)
        return int(ids[self._scores(logits, ids[:kept], position).argmax() if kept > 1 else 0])

    def _propose(self, logits: Logits, position: int, alternatives: int) -> list[tuple[int, float]]:
        ids, kept = self._shortlist(logits, position)
        if len(ids) == 1:
            return [(int(ids[0]), 1.0)]
        scores = self._scores(logits, ids, position)
        choice = int(scores[:kept].argmax())
        ranking = (-scores).argsort()[: alternatives + 1].tolist()
        weights = np.exp(scores - scores[ranking[0]])
        total = float(weights.sum())
        places = [choice, *(place for place in ranking if place != choice)][: alternatives + 1]
        return [(int(ids[place]), float(weights[place]) / total) for place in places]

    def _adjust(
        self,
        logits: Logits,
        tokens: Sequence[int],
        draft: Sequence[int],
        constraint: Constraint | None,
    ) -> Logits:
        if not self._penalises and not self._biased.size and not constraint:
            return logits
        settings, logits = self._settings, logits.copy()
        logits[self._biased] += self._biases
        if constraint:
            constraint.mask(logits, tokens, draft)
        if self._penalises:
            recent = self._recent(tokens, draft)
            seen, counts = np.unique(recent[recent < FIRST_IMAGE_TOKEN], return_counts=True)
            values, penalty = logits[seen], settings.repeat_penalty
            values = np.where(values > 0, values / penalty, values * penalty)
            logits[seen] = values - settings.presence_penalty - settings.frequency_penalty * counts
        return logits

    def _scores(self, logits: Logits, ids: Ids, position: int) -> NDArray[np.float64]:
        """A score is logit / T + noise, multiplied through by T so that it holds at T = 0 too."""
        scores = logits[ids].astype(np.float64)
        if temperature := self._settings.temperature:
            scores += temperature * Noise(self.seed, position).of(ids)
        return scores

    def _shortlist(self, logits: Logits, position: int) -> tuple[Ids, int]:
        """Return the likely tokens. So many of the first may be sampled, and one of those wins."""
        if self._settings.temperature == 0:
            return likeliest(logits, _GREEDY_SHORTLIST, NEAR_TOP), 1
        cut = Truncation(logits, self._settings)
        if cut.has_tail:
            score = float(self._scores(logits, cut.head, position).max())
            if (winner := cut.tail_winner(Noise(self.seed, position), score)) is not None:
                return np.append(cut.head, winner), cut.kept + 1
        near = int(np.count_nonzero(logits[cut.head] >= logits[cut.head[0]] - NEAR_TOP))
        return cut.head[: max(near, cut.kept)], cut.kept

    def _recent(self, tokens: Sequence[int], draft: Sequence[int]) -> NDArray[np.int32]:
        """`tokens` only ever grows, so a long window is not converted again for each row."""
        window = self._settings.repeat_last_n
        self._text.extend(tokens[len(self._text) :])
        recent = self._text[max(0, len(tokens) - window) : len(tokens)] + array("i", draft)
        return np.frombuffer(recent[-window:], np.int32)
