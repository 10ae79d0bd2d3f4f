"""One prompt, with the conversation that leads up to it, and the prompts of one file."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from localspec.messages.conversation import Message
from localspec.sampling import Settings

NO_CATEGORY = "prompts"


class NoPromptError(Exception):
    """An entry is well formed, but asks nothing. Its message is the reason for skipping it."""


class Provenance(NamedTuple):
    """This says where a prompt came from, so that its answer can be matched to it."""

    place: str = ""
    id: str | int | None = None
    unread: tuple[str, ...] = ()
    """The entry also had these, such as images or settings of its own."""


@dataclass(frozen=True)
class Case:
    category: str
    turns: tuple[str, ...]
    history: tuple[Message, ...] = ()
    number: int = field(default=0, compare=False)
    """This is its place in a workload, from 1."""
    # A sweep sets these in place of the flags.
    settings: Settings = field(default_factory=dict, hash=False)
    template: str | None = None
    provenance: Provenance = field(default=Provenance(), compare=False, repr=False)

    @classmethod
    def of(cls, messages: Sequence[Message], category: str = NO_CATEGORY) -> Self:
        """The prompt is the user's last message, since logs end with the reply that was given."""
        said = [Message(each.role, tidy(each.content)) for each in messages]
        asked = [at for at, each in enumerate(said) if each.role == "user" and each.content]
        if not asked:
            raise NoPromptError("no text from the user")
        history = (each for each in said[: asked[-1]] if each.content or each.role != "system")
        return cls(category, (said[asked[-1]].content,), tuple(history))

    @property
    def opening(self) -> list[Message]:
        """These are the messages of its first turn."""
        return [*self.history, Message("user", self.turns[0])]

    def to_json(self) -> dict[str, object]:
        history = [{"role": each.role, "content": each.content} for each in self.history]
        return {"history": history, "turns": self.turns}

    def with_system(self, text: str) -> Self:
        rest = (message for message in self.history if message.role != "system")
        return replace(self, history=(Message("system", text), *rest))


@dataclass
class Content:
    format: str
    cases: list[Case] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    document: str | None = None
    """This is the text of a file that holds no prompts, such as source code."""
    is_guess: bool = False
    """Nothing in the file says that its texts are prompts."""

    @contextmanager
    def counting_skips(self) -> Iterator[None]:
        try:
            yield
        except NoPromptError as reason:
            self.skipped[str(reason)] += 1


def tidy(text: str) -> str:
    """A prompt is the same in every format, and whichever system or web page it came from."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\xa0", " ")).strip()


def numbered(cases: Iterable[Case]) -> list[Case]:
    return [replace(case, number=number) for number, case in enumerate(cases, 1)]
