"""What a benchmark measures: one prompt, answered by every method."""

from dataclasses import dataclass
from typing import NamedTuple

from localspec.drafters.request import NONE
from localspec.engine.decoder import shared_prefix
from localspec.engine.events import Statistics, Step


@dataclass(frozen=True)
class MethodResult:
    tokens: tuple[int, ...]
    text: str
    statistics: Statistics
    steps: tuple[Step, ...]
    prefill_seconds: float
    margins: tuple[float, ...] = ()


class Difference(NamedTuple):
    prompt: int
    turn: int
    position: int
    margin: float
    """Plain decoding's two best scores were this far apart at that position."""


@dataclass(frozen=True)
class CaseResult:
    category: str
    prompt: int
    """Prompts and turns are counted from 1."""
    turn: int
    round: int
    replies: dict[str, MethodResult]
    concurrency: int = 1

    def difference(self, method: str) -> Difference | None:
        """Find the first token in which a method's reply differs from the plain one."""
        plain, other = self.replies[NONE], self.replies[method]
        if plain.tokens == other.tokens:
            return None
        position = shared_prefix(plain.tokens, other.tokens)
        return Difference(self.prompt, self.turn, position, plain.margins[position])
