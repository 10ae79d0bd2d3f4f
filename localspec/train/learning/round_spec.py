"""All that a round's child process is told."""

from msgspec import Struct

from localspec.plan.learning import SpareMemory


class RoundSpec(Struct, frozen=True, kw_only=True):
    folder: str
    target: str
    taps: tuple[int, ...]
    start: str | None
    rivals: str
    drafts_with_start: bool
    has_lookup: bool
    speedups: dict[int, float] | None
    """Rivals that cannot be replayed, such as a draft model, were timed on these sources."""
    head: int
    """The head of this round is in use, unless it is 0."""
    step_costs: list[float]
    """A step with n draft tokens takes so many plain steps."""
    spare: SpareMemory
    threads: int
    context: int
    most_rows: int
    sources: set[int]
    """The features of any others may go."""
    newest: int
    """The latest reply was kept at this time."""
