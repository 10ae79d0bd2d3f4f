"""The messages of a chat."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from localspec.messages.images import LEFT_OUT, MARK, Image

Role = Literal["system", "user", "assistant", "tool"]
LATER_MESSAGE = "\N{SECTION SIGN}"  # No real message is likely to begin so.


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True)
class Message:
    role: Role
    content: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    unread: str = ""
    """This names an image or the like, for which the content has only a placeholder."""
    images: tuple[Image, ...] = ()
    """The content has the mark of each."""
    tool_name: str = ""
    """A result may name its tool, in place of its call's id."""

    def without_images(self) -> "Message":
        if not self.images:
            return self
        content = MARK.sub(LEFT_OUT, self.content)
        return replace(self, content=content, unread=self.unread or "an image", images=())


@dataclass(frozen=True)
class Turn:
    question: str
    """The text of any attached files comes first in it."""
    answer: str = ""
    """This is empty if the reply was stopped before it began, or while the model was reasoning."""
    reasoning: str = ""
    images: tuple[Image, ...] = ()
    files: tuple[str, ...] = ()
    typed: str | None = None
    """If there are `files`, this is the rest of the question."""

    @property
    def own_words(self) -> str:
        return self.question if self.typed is None else self.typed

    @property
    def attached(self) -> tuple[str, ...]:
        return (*self.files, *(image.name for image in self.images))

    def asking(self) -> Message:
        marks = "".join(image.mark for image in self.images)
        return Message("user", marks + self.question, images=self.images)

    def answering(self) -> Message:
        return Message("assistant", self.answer, self.reasoning)


@dataclass
class Conversation:
    system: str | None = None
    turns: list[Turn] = field(default_factory=list)
    forgotten: int = 0
    """The latest prompt lacked so many of the oldest turns. Saving keeps them."""

    def messages_for(self, asked: Turn) -> list[Message]:
        """The model does not see unanswered turns, because many templates refuse them."""
        messages = [] if self.system is None else [Message("system", self.system)]
        for turn in self.turns:
            if turn.answer:
                messages += [turn.asking(), turn.answering()]
        return [*messages, asked.asking()]
