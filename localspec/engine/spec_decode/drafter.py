"""What a drafter is. Throughout, `tokens` is the settled text and `draft` follows it."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

from localspec.engine.sampling.sampler import Sampler
from localspec.errors import LocalspecError
from localspec.runtime.batches.scores import Scores

LEAD_IN = 32
"""So many tokens of a prompt's end go before a reply, so that it matches from its start."""
GAP = 2**32 - 1  # This token parts the texts that lookup searches. It is never proposed.
_ALTERNATIVES = 2  # A later choice of a model is seldom likely enough to be worth a row.


class DraftToken(NamedTuple):
    token: int
    drafter: str
    confidence: float
    """The drafter claims this, from 0 to 1. The policy learns what the claim is worth."""
    lookup_agrees: bool = False
    alternatives: Sequence[tuple[int, float]] = ()
    """These are the drafter's next choices for the same position, each with its confidence."""
    copied: bool = False
    """How copies fare depends on the text, so success in other replies does not raise the odds."""


def draft_token_from(
    scores: Scores, drafter: str, sampler: Sampler, tokens: Sequence[int], draft: Sequence[int]
) -> DraftToken:
    try:
        (token, confidence), *alternatives = sampler.propose(scores, tokens, draft, _ALTERNATIVES)
    except LocalspecError:  # A drafter whose scores overflow is useless, but the reply goes on.
        return DraftToken(tokens[-1], drafter, 0.0)
    return DraftToken(token, drafter, confidence, alternatives=alternatives)


class Branch(NamedTuple):
    """A branch is an alternative to the draft token at `position`. Nothing follows it."""

    position: int
    token: int
    drafter: str


Candidate = tuple[float, DraftToken | Branch]
"""This is a token that could be verified, with the probability that the reply gains it."""


@dataclass(frozen=True)
class Draft:
    """Its batch has a row for the text's last token, then the tokens, padding and branches."""

    tokens: Sequence[DraftToken] = ()
    padding: int = 0
    """These rows only make the batch a cheaper size. They are never accepted."""
    branches: Sequence[Branch] = ()

    @classmethod
    def of(cls, candidates: Sequence[Candidate], rows: int) -> Self:
        """The first candidates get the rows. None of them may come before one that it follows."""
        candidates = candidates[: rows - 1]
        tokens = [each for _, each in candidates if isinstance(each, DraftToken)]
        branches = [each for _, each in candidates if isinstance(each, Branch)]
        return cls(tokens, rows - 1 - len(candidates), branches)

    @property
    def rows(self) -> int:
        return 1 + len(self.tokens) + self.padding + len(self.branches)

    def after(self, row: int, token: int) -> tuple[int, str] | None:
        """If `token` was drafted to follow `row`, return its own row and its drafter."""
        if row < len(self.tokens) and self.tokens[row].token == token:
            return row + 1, self.tokens[row].drafter
        for index, branch in enumerate(self.branches, 1 + len(self.tokens) + self.padding):
            if (branch.position, branch.token) == (row, token):
                return index, branch.drafter
        return None


class ProposeCost(NamedTuple):
    """This gives the time of a drafter's next proposal, and of each after that."""

    first_seconds: float
    later_seconds: float
    max_tokens: int = sys.maxsize


class Drafter(Protocol):
    name: str

    def propose(self, tokens: Sequence[int], draft: Sequence[int], limit: int) -> list[DraftToken]:
        """Propose up to `limit` tokens that follow `tokens + draft`: as many as come at one go."""


class Lookup(Drafter, Protocol):
    """This drafter copies from text that it has seen, and costs next to nothing."""

    def start(self, tokens: Sequence[int], salt: str) -> None:
        """A request begins with this prompt. Until the next, `tokens` only ever grows."""

    def index(self, tokens: Sequence[int]) -> None:
        """Make these tokens searchable. Until the next call, `propose` may leave later ones out."""


class NeuralDrafter(Drafter, Protocol):
    """This drafter runs a model, and so is worth asking only some of the time."""

    reads_states: bool
    """A head reads the target's hidden states, and a draft model reads only the text."""

    def start(self, tokens: Sequence[int], sampler: Sampler) -> None:
        """A request begins with this prompt. Until the next, `tokens` only ever grows."""

    def reaches(self, length: int) -> bool: ...

    def propose_cost(self, depth: int, draft: Sequence[int] = ()) -> ProposeCost:
        """Estimate the time to follow `depth` tokens and `draft`, apart from any prefill."""

    def backlog_seconds(self, tokens: Sequence[int]) -> float: ...

    def prefill(self, tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Prefill the text that it has skipped, yielding (done, total) between batches."""

    def rewind(self, length: int) -> None:
        """Keep its cache for the first `length` tokens."""

    def timings(self) -> Any:
        """Return what its cost estimates rest on at present, as JSON."""

    def with_fixed_costs(self, timings: Any) -> "NeuralDrafter":
        """Return a drafter with the same cache and estimates that never change."""
