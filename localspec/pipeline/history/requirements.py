"""What only some templates require of a tidy history, and the repairs that meet it.

Each requirement has a history that tests it. A template gets the first repair with which it
shows all of that history's text, and none if it does so anyway.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from localspec.messages.conversation import Message, ToolCall
from localspec.pipeline.history.tidy import merged, paragraphs
from localspec.pipeline.tools.tool import Tool

Repair = Callable[[Sequence[Message]], Sequence[Message]]

PROBE_TOOL = Tool(
    "ask_the_pilot", "Radios the pilot.", {"properties": {"pier": {"type": "string"}}}
)
_CALL = ToolCall(PROBE_TOOL.name, {"pier": "north"}, "123456789")
_SYSTEM, QUESTION = Message("system", "Mind the tide."), Message("user", "Is the harbour open?")
_ANSWER, _THANKS = Message("assistant", "Until dusk."), Message("user", "Many thanks.")
EXCHANGE = (
    Message("assistant", "", calls=(_CALL,)),
    Message("tool", "Aye, it is.", call_id=_CALL.id),
)
ANNOUNCED = (replace(EXCHANGE[0], content="I will ask."), EXCHANGE[1])
_NOTHING = "(Nothing was said.)"


class Requirement(NamedTuple):
    probes: Sequence[Sequence[Message]]
    repairs: Sequence[Repair]


def _with_user_first(messages: Sequence[Message]) -> Sequence[Message]:
    start = int(bool(messages) and messages[0].role == "system")
    if start < len(messages) and messages[start].role == "user":
        return messages
    return [*messages[:start], Message("user", _NOTHING), *messages[start:]]


def _with_a_user(messages: Sequence[Message]) -> Sequence[Message]:
    return messages if any(each.role == "user" for each in messages) else _with_user_first(messages)


def _without_empty(messages: Sequence[Message]) -> Sequence[Message]:
    return [
        each if each.calls or each.content.strip() else replace(each, content=_NOTHING)
        for each in messages
    ]


def _text_before_calls(messages: Sequence[Message]) -> Sequence[Message]:
    def apart(message: Message) -> Iterator[Message]:
        if message.calls and message.content:
            yield Message("assistant", message.content)
        yield replace(message, content="") if message.calls else message

    return [each for message in messages for each in apart(message)]


def text_in_result(messages: Sequence[Message]) -> Sequence[Message]:
    kept: list[Message] = []
    for message in messages:
        if kept and kept[-1].calls and (said := kept[-1].content):
            kept[-1] = replace(kept[-1], content="")
            note = f"(Before the call, the assistant said: {said})"
            message = replace(message, content=paragraphs(message.content, note))
        kept.append(message)
    return kept


def _user_in_result(messages: Sequence[Message]) -> Sequence[Message]:
    """Mistral's templates want the assistant to speak between a result and the user."""
    kept: list[Message] = []
    for message in messages:
        if message.role == "user" and kept and kept[-1].role == "tool":
            kept[-1] = replace(kept[-1], content=paragraphs(kept[-1].content, message.content))
        else:
            kept.append(message)
    return kept


def _system_in_user(messages: Sequence[Message]) -> Sequence[Message]:
    """Mistral Nemo's template shows the system message only if the user has the last word."""
    if not messages or messages[0].role != "system" or messages[-1].role == "user":
        return messages
    return merged([replace(messages[0], role="user"), *messages[1:]])


OF_ANY_CHAT = (
    Requirement([[_ANSWER, _THANKS], [_SYSTEM, _ANSWER, _THANKS]], [_with_user_first]),
    Requirement([[_SYSTEM], []], [_with_a_user]),
    Requirement(
        [[Message("system", ""), Message("user", ""), _ANSWER, Message("user", " ")]],
        [_without_empty],
    ),
)
OF_CALLS = (
    Requirement(
        [[*EXCHANGE, _ANSWER, _THANKS], EXCHANGE],
        [_with_a_user, _with_user_first],
    ),
    Requirement([[QUESTION, EXCHANGE[0], replace(EXCHANGE[1], content="")]], [_without_empty]),
    Requirement(
        [[QUESTION, *ANNOUNCED], [QUESTION, *ANNOUNCED, _ANSWER, _THANKS]],
        [_text_before_calls, text_in_result],
    ),
    Requirement([[QUESTION, *EXCHANGE, _THANKS]], [_user_in_result]),
    Requirement([[_SYSTEM, QUESTION, *EXCHANGE, _THANKS]], [_system_in_user]),
)
