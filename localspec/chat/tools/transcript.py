"""From the messages that an agent sends to those that a chat template can show."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from localspec.chat.conversation import Message, ToolCall
from localspec.chat.tools.base import Tool, ToolFormat

_INSTRUCTIONS = """\
You can call these tools:
<tools>
{tools}
</tools>

To call one, write its name and arguments as JSON, like this, and wait for the result:
<tool_call>
{{"name": "the_tool", "arguments": {{"its_parameter": "a value"}}}}
</tool_call>"""


def declarations(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": _declared(tool)} for tool in tools]


def for_format(messages: Sequence[Message], format_: ToolFormat) -> list[Message]:
    """Prepare the messages for a template that shows tools itself."""
    shown = [_with_short_ids(message) for message in messages]
    if format_.calls_stand_alone:
        shown = [
            replace(each, content="", reasoning=_joined(each.reasoning, each.content))
            if each.calls
            else each
            for each in shown
        ]
    return shown if format_.separator is not None else list(_one_call_at_a_time(shown))


def spelled_out(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """For a template without tools, turn tools, calls and results into text in Hermes' format."""
    shown = list(messages)
    if tools:
        listed = "\n".join(json.dumps(_declared(tool), ensure_ascii=False) for tool in tools)
        place = int(bool(shown) and shown[0].role == "system")
        shown.insert(place, Message("system", _INSTRUCTIONS.format(tools=listed)))
    return tidied([_as_text(message) for message in shown])


def tidied(messages: Sequence[Message]) -> list[Message]:
    """Many templates refuse or drop a late system message, and two of one role in a row."""
    tidy: list[Message] = []
    for message in messages:
        if message.role == "system" and tidy and tidy[-1].role != "system":
            message = replace(message, role="user")
        if not tidy or message.role != tidy[-1].role or message.role == "tool":
            tidy.append(message)
            continue
        last = tidy[-1]
        tidy[-1] = Message(
            last.role,
            _joined(last.content, message.content),
            _joined(last.reasoning, message.reasoning),
            last.calls + message.calls,
        )
    return tidy


def _joined(first: str, second: str) -> str:
    return f"{first}\n\n{second}" if first and second else first or second


def _declared(tool: Tool) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.schema}


def _as_text(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", f"<tool_response>\n{message.content}\n</tool_response>")
    calls = [f"<tool_call>\n{_as_json(call)}\n</tool_call>" for call in message.calls]
    return replace(message, content=_joined(message.content, "\n".join(calls)), calls=())


def _as_json(call: ToolCall) -> str:
    return json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates take nine letters or digits, and no other cares."""

    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]

    calls = tuple(call._replace(id=short(call.id)) for call in message.calls)
    return replace(message, calls=calls, call_id=short(message.call_id))


def _one_call_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """Each later call of a message moves to just before its result."""
    pending: dict[str, ToolCall] = {}
    for message in messages:
        if message.role == "tool" and message.call_id in pending:
            yield Message("assistant", "", calls=(pending.pop(message.call_id),))
        elif message.calls:
            pending = {call.id: call for call in message.calls[1:]}
            message = replace(message, calls=message.calls[:1])
        yield message
