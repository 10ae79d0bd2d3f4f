"""The draft tokens that cost nothing: what a grammar forces, and otherwise what lookup finds."""

from collections.abc import Sequence
from itertools import takewhile

from localspec.engine.sampling.sampler import Sampler
from localspec.engine.spec_decode.drafter import Drafter, DraftToken

GRAMMAR = "grammar"
_LEAD_IN = 32  # tokens of the prompt's end, so that a prediction matches from the reply's start
_GAP = -1  # a token that matches nothing


class FreeDrafter:
    def __init__(self, lookup: Drafter | None) -> None:
        self._lookup = lookup

    def start(self, tokens: Sequence[int], sampler: Sampler, prediction: Sequence[int]) -> None:
        self._constraint = sampler.constraint
        self._preface = [*tokens[-_LEAD_IN:], *prediction, _GAP] if prediction else []
        self._text = list(self._preface)
        if self._lookup:
            self._lookup.start(self._searched(tokens), sampler)

    def propose(self, tokens: Sequence[int], draft: Sequence[int], limit: int) -> list[DraftToken]:
        constraint = self._constraint
        if constraint and (forced := constraint.forced(tokens, draft)):
            return [DraftToken(token, GRAMMAR, 1.0) for token in forced[:limit]]
        if self._lookup is None:
            return []
        proposals = self._lookup.propose(self._searched(tokens), draft, limit)
        if self._preface:
            proposals = list(takewhile(lambda proposal: proposal.token != _GAP, proposals))
        if constraint:
            del proposals[
                constraint.admitted(tokens, draft, [proposal.token for proposal in proposals]) :
            ]
        return proposals

    def _searched(self, tokens: Sequence[int]) -> Sequence[int]:
        if not self._preface:
            return tokens
        self._text += tokens[len(self._text) - len(self._preface) :]
        return self._text
