"""What a request asks of the engine."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from localspec.errors import LocalspecError

if TYPE_CHECKING:
    from localspec.engine.grammar import Grammar


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The defaults are llama.cpp's."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_last_n: int = 64
    seed: int | None = None
    """None draws a new one for each reply."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise LocalspecError(f"--{name.replace('_', '-')} is {value}.", "Give a number.")

    @property
    def is_deterministic(self) -> bool:
        return self.seed is not None or self.temperature == 0


@dataclass(frozen=True, kw_only=True)
class Request:
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    bias: Mapping[int, float] = field(default_factory=dict)
    """Added to the logits of these tokens."""
    grammar: "Grammar | None" = None
    prediction: Sequence[int] = ()
    """Text that the reply is expected to resemble. It changes only the speed."""
