"""Lookup proposes that the text goes on as it did the last time that it ended this way."""

from collections import defaultdict
from collections.abc import Sequence

from localspec.engine.decoder import shared_prefix
from localspec.engine.sampling.sampler import Sampler
from localspec.engine.spec_decode.drafter import DraftToken

LOOKUP = "lookup"
_VOTING_LENGTH = 6  # tokens: earlier places that match so far back vote on what follows
_MAX_VOTERS = 48
_MAX_FALLBACKS = 32  # a draft's walk is thrown away, so its cost is not amortised


class SuffixIndex:
    """This suffix automaton finds the longest repeated suffix, in amortised O(1) a token.

    A state stands for the substrings that end at the same positions. `_longest` is the length of
    its longest, `_link` the state of that one's next shorter suffixes, and `_end` the position just
    after one of its occurrences. State 0 is the empty string.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._next: list[dict[int, int]] = [{}]
        self._link = [-1]
        self._longest = [0]
        self._end = [0]
        self._last = 0

    def append(self, token: int) -> None:
        # The match that is about to be left behind becomes its state's most recent occurrence.
        if self.tokens:
            self._end[self._link[self._last]] = len(self.tokens)
        self.tokens.append(token)
        state, self._last = self._last, self._add({}, 0, len(self.tokens), len(self.tokens))
        while state >= 0 and token not in self._next[state]:
            self._next[state][token] = self._last
            state = self._link[state]
        if state >= 0:
            self._link[self._last] = self._split(state, token)

    def match(self, draft: Sequence[int]) -> tuple[int, int]:
        """Return the length and end of the longest suffix of `tokens + draft` within `tokens`.

        Without a draft, the occurrence that ends `tokens` does not count.
        """
        state = max(self._link[self._last], 0)
        length = self._longest[state]
        for token in draft:
            for fallbacks in range(_MAX_FALLBACKS + 1):
                if state == 0 or token in self._next[state]:
                    break
                state = self._link[state] if fallbacks < _MAX_FALLBACKS else 0
                length = self._longest[state]
            state = self._next[state].get(token, 0)
            length = length + 1 if state else 0
        return length, self._end[state]

    def _split(self, state: int, token: int) -> int:
        old, longest = self._next[state][token], self._longest[state] + 1
        if self._longest[old] == longest:
            return old
        new = self._add(dict(self._next[old]), self._link[old], longest, self._end[old])
        self._link[old] = new
        while state >= 0 and self._next[state].get(token) == old:
            self._next[state][token] = new
            state = self._link[state]
        return new

    def _add(self, transitions: dict[int, int], link: int, longest: int, end: int) -> int:
        self._next.append(transitions)
        self._link.append(link)
        self._longest.append(longest)
        self._end.append(end)
        return len(self._link) - 1


class LookupDrafter:
    name = LOOKUP

    def __init__(self) -> None:
        self._forget()

    def start(self, tokens: Sequence[int], sampler: Sampler) -> None:
        if shared_prefix(self._index.tokens, tokens) < len(self._index.tokens):
            self._forget()
        self._append(tokens)

    def propose(self, tokens: Sequence[int], draft: Sequence[int], limit: int) -> list[DraftToken]:
        self._append(tokens)
        length, end = self._index.match(draft)
        if length == 0:
            return []
        # A copy that runs off the end goes on through the draft and itself, as a repeat does.
        copied = [*tokens[end : end + limit], *draft]
        for index in range(limit - len(copied)):
            copied.append(copied[index])

        others, proposals = self._other_ends(draft, length, end), []
        for ahead, token in enumerate(copied[:limit]):
            voters = agreeing = 1
            if others:
                others = [other for other in others if other + ahead < len(tokens)]
                voters += len(others)
                others = [other for other in others if tokens[other + ahead] == token]
                agreeing += len(others)
            confidence = _confidence(length + ahead, agreeing, voters)
            proposals.append(DraftToken(token, LOOKUP, confidence, copied=True))
        return proposals

    def _other_ends(self, draft: Sequence[int], length: int, end: int) -> list[int]:
        tokens, span = self._index.tokens, min(length, _VOTING_LENGTH)
        ending = [*tokens[-span:], *draft][-span:]
        recent = self._ends[ending[-1]][-_MAX_VOTERS:]
        return [at for at in recent if at != end and tokens[at - span : at] == ending]

    def _append(self, tokens: Sequence[int]) -> None:
        for token in tokens[len(self._index.tokens) :]:
            self._index.append(token)
            self._ends[token].append(len(self._index.tokens))

    def _forget(self) -> None:
        self._index = SuffixIndex()
        self._ends = defaultdict[int, list[int]](list)


def _confidence(length: int, agreeing: int, voters: int) -> float:
    """This was tuned on the built-in prompts, on the low side: a long wrong copy is costly."""
    odds: float = 0.5 * length**0.9 * agreeing**0.5 * 13 ** (agreeing / voters - 1)
    return odds / (1 + odds)
