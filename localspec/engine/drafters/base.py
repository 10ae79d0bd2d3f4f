"""What a drafter is. Throughout, `tokens` is the settled text and `draft` follows it."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

from localspec.engine.decoder import Logits
from localspec.engine.sampler import Sampler
from localspec.errors import LocalspecError

SHORT_BACKLOG = 8  # tokens that ride along with the next guess instead of taking a batch
_RIVALS = 2  # for each guess of a model


class Guess(NamedTuple):
    token: int
    drafter: str
    confidence: float
    """The drafter's own figure, from 0 to 1. The scheduler learns what it is worth."""
    seconded: bool = False
    """Lookup guessed the same."""
    rivals: Sequence[tuple[int, float]] = ()
    """The drafter's next choices for the same place, each with its confidence."""
    copied: bool = False
    """How copies fare depends on the text, so success in other replies does not raise the odds."""


def guess_from(
    logits: Logits, drafter: str, sampler: Sampler, tokens: Sequence[int], draft: Sequence[int]
) -> Guess:
    try:
        (token, confidence), *rivals = sampler.guess(logits, tokens, draft, _RIVALS)
    except LocalspecError:  # A drafter whose scores overflow is useless, but the reply goes on.
        return Guess(tokens[-1], drafter, 0.0)
    return Guess(token, drafter, confidence, rivals=rivals)


class Branch(NamedTuple):
    """A second choice, in place of the guess at `position` of the draft. Nothing follows it."""

    position: int
    token: int
    drafter: str


Node = tuple[float, Guess | Branch]
"""A token that could be sent, with the probability that the reply gains it."""


@dataclass(frozen=True)
class Draft:
    """Its batch has a row for the text's last token, the guesses, the padding and the branches."""

    guesses: Sequence[Guess] = ()
    padding: int = 0
    """Rows added to reach a cheaper batch size. They are never accepted."""
    branches: Sequence[Branch] = ()

    @classmethod
    def of(cls, nodes: Sequence[Node], rows: int) -> Self:
        """The first nodes get the rows. None of them comes before one that it follows."""
        nodes = nodes[: rows - 1]
        guesses = [node for _, node in nodes if isinstance(node, Guess)]
        branches = [node for _, node in nodes if isinstance(node, Branch)]
        return cls(guesses, rows - 1 - len(nodes), branches)

    def after(self, row: int, token: int) -> tuple[int, str] | None:
        """The row of `token` where it follows `row`, and who drafted it."""
        if row < len(self.guesses) and self.guesses[row].token == token:
            return row + 1, self.guesses[row].drafter
        for index, branch in enumerate(self.branches, 1 + len(self.guesses) + self.padding):
            if (branch.position, branch.token) == (row, token):
                return index, branch.drafter
        return None


class Quote(NamedTuple):
    """What further guesses would cost."""

    first_seconds: float
    later_seconds: float
    """For each after the first."""
    guesses: int = sys.maxsize
    """The most that it can still make."""


class Drafter(Protocol):
    name: str

    def start(self, tokens: Sequence[int], sampler: Sampler) -> None:
        """A request begins with this prompt. Until the next, `tokens` only ever grows."""

    def propose(self, tokens: Sequence[int], draft: Sequence[int], limit: int) -> list[Guess]:
        """Up to `limit` guesses that follow `tokens + draft`: as many as come at one go."""


class CostlyDrafter(Drafter, Protocol):
    """A drafter that runs a model, and so is worth asking only some of the time."""

    reads_states: bool
    """A head reads the target's hidden states, and a draft model reads only the text."""

    def reaches(self, length: int) -> bool:
        """Whether its context holds `length` tokens."""

    def quote(self, depth: int, draft: Sequence[int] = ()) -> Quote:
        """For guesses that follow `depth` tokens and `draft`, when it is up to date."""

    def backlog_seconds(self, tokens: Sequence[int]) -> float:
        """The cost of reading the part of `tokens` that it has skipped."""

    def catch_up(self, tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Read a long backlog ahead of `propose`, yielding (done, total) between batches."""

    def rewind(self, length: int) -> None:
        """Keep what it has read of the first `length` tokens."""

    def timings(self) -> Any:
        """Return what its quotes rest on at present, as JSON."""

    def priced(self, timings: Any) -> "CostlyDrafter":
        """Return a drafter for one request, with the same cache and quotes that never change."""
