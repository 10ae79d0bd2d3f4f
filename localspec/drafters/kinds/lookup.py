"""Lookup proposes that the text goes on as it did wherever it ended this way before.

It searches the text itself, earlier replies and the user's corpus. The places that match vote on
each token, and the count of their votes gives its probability (after arXiv 2411.04975). The
constants were fitted to tool calls, code and prose together.
"""

import math
from array import array
from collections.abc import Sequence
from operator import itemgetter

from localspec.drafters.history import ReplyHistory
from localspec.drafters.suffix_array import SPAN, SuffixArray
from localspec.engine.decoder import shared_prefix
from localspec.engine.spec_decode.drafter import DraftToken
from localspec.runtime.batches.image_tokens import FIRST_IMAGE_TOKEN

LOOKUP = "lookup"
_MAX_VOTERS = 8  # from each index
_LENGTH_POWER = 2.5  # A vote weighs its match's length to this power.
# A match in the text itself weighs more than one elsewhere, and the more the nearer it is.
_OWN_WEIGHT, _AGE_POWER = 16.0, -0.3
_OLDER_VERSION = 0.7  # Of long matches, as in the versions of a file, each older one counts less.
_ALTERNATIVES = 3
_RIVALS_RIGHT = 0.35  # Where the vote is wrong, one of the tokens that lost it is right this often.
_NO_RIVALS: Sequence[tuple[int, float]] = ()
_HOPELESS = 0.02  # A draft ends once it is so unlikely to be accepted whole.
# A copy that breaks off, as at a changed name, is looked for again within so many tokens.
_RESUME_TOKENS, _RESUME_BONUS, _SHORTEST_COPY = 24, 2, 4

_Voter = tuple[float, int, bool, Sequence[int]]
"""This is a match's weight and length, whether it is in the text itself, and what followed it."""


class LookupDrafter:
    name = LOOKUP

    def __init__(
        self, history: ReplyHistory | None = None, corpus: SuffixArray | None = None
    ) -> None:
        self._history, self._corpus = history, corpus
        self._own, self._salt = SuffixArray(), ""
        self._indexes_itself = True
        self._copy: tuple[int, _Voter] | None = None
        """This is the latest good match, with the length that the text had then."""

    def start(self, tokens: Sequence[int], salt: str = "") -> None:
        shared = shared_prefix(self._own.tokens, tokens) if salt == self._salt else 0
        self._own.keep(0, shared)
        self._own.extend(tokens[shared:])
        self._salt, self._copy = salt, None

    def index(self, tokens: Sequence[int]) -> None:
        self._indexes_itself = False
        self._own.extend(tokens[len(self._own) :])

    def propose(self, tokens: Sequence[int], draft: Sequence[int], limit: int) -> list[DraftToken]:
        if self._indexes_itself:
            self._own.extend(tokens[len(self._own) :])
        voters = self._voters([*tokens[len(self._own) :], *draft], limit, is_settled=not draft)
        proposals, survival = list[DraftToken](), 1.0
        for ahead in range(limit if voters else 0):
            following = [voter[3][ahead] for voter in voters]
            token, share, rivals = following[0], 1.0, _NO_RIVALS
            if following.count(token) < len(following):
                token, share, rivals = _vote(voters, following)
                voters = [voter for voter in voters if voter[3][ahead] == token]
            if token >= FIRST_IMAGE_TOKEN or survival < _HOPELESS:  # That includes a gap.
                break
            _, length, is_own, _ = voters[0]
            confidence = _confidence(length + ahead, len(voters), share, is_own)
            others = rivals and [(rival, part * (1 - confidence)) for rival, part in rivals]
            proposals.append(DraftToken(token, LOOKUP, confidence, False, others, True))
            survival *= confidence
        return proposals

    def _voters(self, rest: Sequence[int], limit: int, *, is_settled: bool) -> list[_Voter]:
        """List the places that match the indexed text and its `rest`, the weightiest first."""
        own, voters, ahead = self._own, list[_Voter](), limit + _RESUME_TOKENS
        ending = own.ending(rest)
        earlier = None if self._history is None else self._history.index(self._salt)
        for index in filter(None, (own, earlier, self._corpus)):
            scale = 1.0
            for length, age, following in index.matches(ending, _MAX_VOTERS, ahead):
                weight, copied = scale * length**_LENGTH_POWER, following
                scale *= _OLDER_VERSION if length >= SPAN else 1.0
                if index is own:
                    weight *= _OWN_WEIGHT * age**_AGE_POWER
                    if age < ahead:  # It goes on through the rest and itself, as a repeat does.
                        copied = [*following, *rest] * (ahead // age + 1)
                voters.append((weight, length, index is own, copied))
        best = max(voters, key=itemgetter(0), default=None)
        if best and best[1] >= _SHORTEST_COPY:
            self._copy = (len(own) + len(rest), best) if is_settled else self._copy
        elif self._copy:
            written = len(own) + len(rest) - self._copy[0]
            voters += _resumed(self._copy[1], ending, written, limit)
        return sorted(voters, key=itemgetter(0), reverse=True)


def _vote(
    voters: Sequence[_Voter], tokens: Sequence[int]
) -> tuple[int, float, Sequence[tuple[int, float]]]:
    """Return the winner, its share, and its rivals with their probabilities should it be wrong."""
    votes = dict.fromkeys(tokens, 0.0)
    for voter, token in zip(voters, tokens, strict=True):
        votes[token] += voter[0]
    winner, *rivals = sorted(votes, key=votes.__getitem__, reverse=True)
    won = votes.pop(winner)
    lost = sum(votes.values())
    likeliest = [rival for rival in rivals[:_ALTERNATIVES] if rival < FIRST_IMAGE_TOKEN]
    return winner, won / (won + lost), [(r, _RIVALS_RIGHT * votes[r] / lost) for r in likeliest]


def _resumed(copy: _Voter, ending: "array[int]", written: int, limit: int) -> list[_Voter]:
    """Find the text's last token again in a copy that it left during its last `written` tokens."""
    weight, length, is_own, following = copy
    if not 0 < written <= len(following):
        return []
    left_at = shared_prefix(ending[-written:], following)
    places = [at for at in range(left_at, len(following) - limit) if following[at] == ending[-1]]
    if not places:
        return []
    shared, _, at = max(
        (shared_prefix(following[at::-1], ending[::-1]), -abs(at + 1 - written), at)
        for at in places
    )
    shared += _RESUME_BONUS
    return [(weight * (shared / length) ** _LENGTH_POWER, shared, is_own, following[at + 1 :])]


def _confidence(length: int, agreeing: int, share: float, is_own: bool) -> float:
    """So many places agree on a token, with this share of the votes and this best length."""
    odds: float = 0.075 * length**0.7 * agreeing**0.85 * math.sqrt(share / (1.02 - share))
    odds *= 1.5 if is_own else 1.0
    return odds / (1 + odds)
