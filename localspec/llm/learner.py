"""What an LLM and its clients ask of --learn. `train/learning` does the work."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from localspec.engine.events import Statistics

if TYPE_CHECKING:  # A chat on a server needs neither.
    from localspec.plan.memory.footprint import Footprint
    from localspec.store.learned import LearningStatus


class Learner(Protocol):
    """Only the thread that steps the model may call it, except for `pause` and `status`."""

    @property
    def status(self) -> "LearningStatus": ...

    def keep(
        self, statistics: Statistics, prompt: Sequence[int], reply: Sequence[int], salt: str
    ) -> None:
        """Keep one of the owner's replies, and let lookup draft from it."""

    def pause(self) -> None:
        """Stop all work now, since the model is wanted. `work` goes on once it is left alone."""

    def tidy(self) -> None:
        """Let go of whatever the user has deleted. No reply may be under way."""

    def work(self, others: Sequence["Footprint"] = ()) -> float:
        """Do a fraction of a second's work, and return the seconds until more is due, or infinity.

        No reply may be under way. The `others` are the models that are loaded beside this one.
        """

    @property
    def holds_memory(self) -> bool: ...

    def release(self) -> None:
        """Free the memory of the work under way, which `work` takes up again."""

    def take_notices(self) -> list[str]: ...
