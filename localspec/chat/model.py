"""All that a chat asks of its model, which this process or a server has loaded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

from localspec.engine.events import Cancelled, Events
from localspec.llm.learner import Learner
from localspec.llm.remote.wire import ModelFacts
from localspec.pipeline.request import ChatRequest
from localspec.reporting import Reporter


class ChatModel(ABC):
    """A method that changes the model returns the one to go on with, which may be elsewhere."""

    server: str | None = None
    """The server at this URL has the model loaded."""

    @property
    @abstractmethod
    def facts(self) -> ModelFacts: ...

    @property
    @abstractmethod
    def pair(self) -> tuple[str, list[str]]:
        """Return the MODEL and the --draft values that open it again."""

    @abstractmethod
    def generate(self, request: ChatRequest, cancelled: Cancelled) -> Events: ...

    @abstractmethod
    def prompt(self, request: ChatRequest) -> list[int]: ...

    @abstractmethod
    def count_tokens(self, text: str) -> int: ...

    @abstractmethod
    def check_reasoning(self, level: str | None) -> None: ...

    @abstractmethod
    def remember(self) -> None:
        """Make it the model that a bare `localspec chat` opens."""

    @abstractmethod
    def another(self, model: str) -> "ChatModel": ...

    @abstractmethod
    def with_context(self, tokens: int) -> "ChatModel": ...

    @abstractmethod
    def with_drafts(self, values: Sequence[str], length: int | None) -> "ChatModel":
        """Without any --draft values, only the draft length changes."""

    @abstractmethod
    def with_images(self) -> "ChatModel": ...

    @property
    def calibration_seconds(self) -> float:
        return 0.0

    @property
    def learner(self) -> Learner | None:
        """A server gives its own learner the time to work."""
        return None

    def still_there(self) -> "ChatModel":
        """If its server has stopped, open the model anew."""
        return self

    # A server sees to its own caches, and to what its lookup knows.

    def recall(self, answers: Callable[[], Sequence[str]]) -> None:  # noqa: B027
        """Let lookup draft from these answers, of which the latest comes first."""

    def save_cache(  # noqa: B027
        self, folder: Path, request: ChatRequest, reporter: Reporter
    ) -> None:
        """Keep what the next prompt will share with the `request`."""

    def restore_cache(self, folder: Path, request: ChatRequest) -> None: ...  # noqa: B027
