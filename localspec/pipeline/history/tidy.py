"""What every history is brought to, whatever the template.

At most one system message comes first, no speaker has two turns in a row, and each call is followed
by its own result.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from localspec.messages.conversation import Message

NO_RESULT, NO_ANSWER = "(The call gave no result.)", "(No answer.)"


def tidied(messages: Sequence[Message]) -> list[Message]:
    spoken = (each for each in messages if each.role != "assistant" or not is_empty(each))
    return [
        replace(each, content=NO_ANSWER)
        if each.role == "assistant" and not (each.calls or each.content.strip())
        else each
        for each in merged(_with_results(merged(spoken)))
    ]


def is_empty(message: Message) -> bool:
    return not (message.content.strip() or message.reasoning.strip() or message.calls)


def merged(messages: Iterable[Message]) -> list[Message]:
    """Many templates refuse or drop a late system message, and two of one role in a row."""
    runs: list[list[Message]] = []
    for message in messages:
        if message.role == "system" and runs and runs[-1][0].role != "system":
            message = replace(message, role="user")
        if runs and message.role == runs[-1][0].role != "tool":
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        replace(
            run[0],
            content=paragraphs(*(each.content for each in run)),
            reasoning=paragraphs(*(each.reasoning for each in run)),
            calls=tuple(call for each in run for call in each.calls),
        )
        for run in runs
    ]


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _with_results(messages: Iterable[Message]) -> list[Message]:
    """Each call keeps a place for its result. A result without a call is told by the user."""
    kept: list[Message] = []
    waiting: dict[str, list[int]] = {}  # the places that are free, by the client's id
    latest: list[int] = []  # those of the latest calls
    tools: dict[int, str] = {}
    for message in messages:
        if message.role != "tool":
            ids = [_short_id(len(kept) + index) for index in range(len(message.calls))]
            calls = tuple(
                call._replace(id=id_) for call, id_ in zip(message.calls, ids, strict=True)
            )
            kept.append(replace(message, calls=calls))
            latest = list(range(len(kept), len(kept) + len(calls)))
            kept += [Message("tool", NO_RESULT, call_id=id_) for id_ in ids]
            waiting |= {call.id: [] for call in message.calls}  # Some clients use an id again.
            for call, place in zip(message.calls, latest, strict=True):
                waiting[call.id].append(place)
                tools[place] = call.name
            continue
        # Its id says which call it answers, or else its tool's name does, or else the order.
        if message.call_id and message.call_id in waiting:
            places = waiting[message.call_id]
        elif message.tool_name:
            places = [place for place in latest if tools[place] == message.tool_name]
        else:
            places = waiting.get("", []) if message.call_id else latest
        if free := [place for place in places if kept[place].content is NO_RESULT]:
            kept[free[0]] = replace(kept[free[0]], content=message.content)
        else:
            kept.append(Message("user", f"The result of a tool:\n{message.content}"))
    return kept


def _short_id(number: int) -> str:
    """Mistral's templates take nine letters or digits, and no other cares."""
    return hashlib.sha256(str(number).encode()).hexdigest()[:9]
