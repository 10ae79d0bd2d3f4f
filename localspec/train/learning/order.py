"""All that a lesson's process is told."""

from msgspec import Struct

from localspec.plan.learning import SpareMemory


class LessonOrder(Struct, frozen=True, kw_only=True):
    course: str
    target: str
    taps: tuple[int, ...]
    start: str | None
    """This head was published or trained, and is fine-tuned. Without one, a new head is made."""
    drafts_with_start: bool
    head: int
    """The head of this lesson is in use, unless it is 0."""
    has_lookup: bool
    rival_speedup: float
    """A drafter that cannot be replayed, such as a draft model, made replies so much faster."""
    step_costs: list[float]
    spare: SpareMemory
    threads: int
    context: int
    most_rows: int
    sources: set[int]
    """The features of any others may go."""
    newest: int
