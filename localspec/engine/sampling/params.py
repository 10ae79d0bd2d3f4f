"""The parameters that decide how tokens are sampled."""

import math
from dataclasses import dataclass

from localspec.errors import LocalspecError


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
