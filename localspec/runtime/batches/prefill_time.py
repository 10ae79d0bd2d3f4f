"""How fast a slot has read prompts, which tells whether a cache on disk would be faster."""

from dataclasses import dataclass


@dataclass
class PrefillTime:
    tokens: int = 0
    seconds: float = 0.0
    earlier: float = 0.0
    """A token took so long when the cache that the slot has restored was made."""

    def add(self, tokens: int, seconds: float) -> None:
        self.tokens += tokens
        self.seconds += seconds

    @property
    def seconds_a_token(self) -> float:
        """A short batch is slower than a long one, so the lower figure counts."""
        own = self.seconds / self.tokens if self.tokens else 0.0
        return min(filter(None, (own, self.earlier)), default=0.0)
