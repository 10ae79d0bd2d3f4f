"""The messages of a chat."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Role = Literal["system", "user", "assistant", "tool"]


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


@dataclass(frozen=True)
class Turn:
    question: str
    answer: str = ""
    """This is empty if the reply was stopped before it began, or while the model was reasoning."""
    reasoning: str = ""


@dataclass
class Conversation:
    system: str | None = None
    turns: list[Turn] = field(default_factory=list)
    forgotten: int = 0
    """So many of the oldest turns no longer fit the context. Saving keeps them."""

    def messages(self) -> list[Message]:
        return self._flatten(self.turns)

    def messages_for(self, question: str, *, skip: int) -> list[Message]:
        """The model does not see unanswered turns, because many templates refuse them."""
        answered = [turn for turn in self.turns[skip:] if turn.answer]
        return [*self._flatten(answered), Message("user", question)]

    def _flatten(self, turns: list[Turn]) -> list[Message]:
        messages = [] if self.system is None else [Message("system", self.system)]
        for turn in turns:
            messages.append(Message("user", turn.question))
            messages.append(Message("assistant", turn.answer, turn.reasoning))
        return messages
