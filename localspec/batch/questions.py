"""What a batch asks: one question for each turn of each prompt, and the row that answers it."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from localspec.engine.events import Finished
from localspec.messages.case import NO_CATEGORY, Case
from localspec.messages.conversation import Message
from localspec.store.files import name_for

Key = tuple[int, int]
AnswerRow = dict[str, Any]
_REPLY_FIELDS = (
    "text",
    "reasoning",
    "finish_reason",
    "limit",
    "prompt_tokens",
    "reply_tokens",
    "seed",
)


class Question(NamedTuple):
    case: Case
    turn: int
    """This counts from 1, as the case's number does."""
    settings: str
    """This is a hash of the model and of all else that the questions of a batch share."""

    @property
    def key(self) -> Key:
        return self.case.number, self.turn

    @property
    def fingerprint(self) -> str:
        history = [(message.role, message.content) for message in self.case.history]
        asked = self.case.provenance.id, history, self.case.turns[: self.turn]
        return f"{self.settings}-{hash_of(asked)}"

    def messages(self, earlier_answers: Sequence[str]) -> list[Message]:
        messages = self.case.opening
        for answer, text in zip(earlier_answers, self.case.turns[1:], strict=False):
            messages += [Message("assistant", answer), Message("user", text)]
        return messages

    def answered(self, reply: Message, finished: Finished) -> AnswerRow:
        lengths = finished.statistics.prompt_tokens, len(finished.tokens)
        ending = finished.reason, finished.limit
        values = reply.content, reply.reasoning, *ending, *lengths, finished.seed
        return self._row(dict(zip(_REPLY_FIELDS, values, strict=True)), None)

    def failed(self, error: str) -> AnswerRow:
        return self._row(dict.fromkeys(_REPLY_FIELDS), error)

    def _row(self, reply: dict[str, object], error: str | None) -> AnswerRow:
        case = self.case
        return {
            "index": case.number,
            "turn": self.turn,
            "fingerprint": self.fingerprint,
            "id": case.provenance.id,
            "source": case.provenance.place,
            "category": None if case.category == NO_CATEGORY else case.category,
            "prompt": case.turns[self.turn - 1],
            **reply,
            "unread": case.provenance.unread,
            "error": error,
        }


def questions_of(cases: Sequence[Case], settings: str) -> Iterator[Question]:
    for case in cases:
        yield from (Question(case, turn, settings) for turn in range(1, len(case.turns) + 1))


def hash_of(value: object) -> str:
    return name_for(json.dumps(value), 12)
