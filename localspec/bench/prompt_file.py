"""A user's own prompts: text, JSON or JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from localspec.bench.workload import Case, Workload
from localspec.chat.conversation import Message, Role
from localspec.errors import LocalspecError
from localspec.store.records import json_records
from localspec.store.text import read_text

_NO_CATEGORY = "prompts"
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{"])')
_SEPARATOR = re.compile(r"^---[ \t]*$", re.MULTILINE)
_INVISIBLE = re.compile("[\ufeff\x1a]")  # Joined files have marks and end-of-file bytes inside.
# Not every template knows tools, so their results arrive as the user's words.
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "tool": "user",
    "assistant": "assistant",
}
_FORMS = 'Each entry needs "prompt" (text), "turns" (a list of texts) or "messages".'


def read_prompts(path: Path) -> Workload:
    text = read_text(path)
    is_json = path.suffix.lower() in JSON_SUFFIXES or _JSON_START.match(text)
    cases = tuple(_json_cases(text, path) if is_json else _text_cases(text))
    if not cases:
        raise LocalspecError(f"{path} holds no prompts.", "Give one on each line, as text or JSON.")
    return Workload(path.name, cases)


def _text_cases(text: str) -> Iterator[Case]:
    text = _INVISIBLE.sub("", text)
    for prompt in _SEPARATOR.split(text) if _SEPARATOR.search(text) else text.split("\n"):
        if prompt.strip():
            yield Case(_NO_CATEGORY, (prompt.strip(),))


def _json_cases(text: str, path: Path) -> Iterator[Case]:
    for record in json_records(text, path):
        is_array = isinstance(record.value, list)
        for number, entry in enumerate(record.items() if is_array else [record], 1):
            try:
                yield case_from(entry.value)
            except ValueError as error:
                place = entry.place + f", entry {number}" * is_array
                raise LocalspecError(f"{place}: {error}.", _FORMS) from error


def case_from(entry: Any) -> Case:
    """Raise ValueError, with what is wrong, if the entry is no prompt."""
    if isinstance(entry, str):
        entry = {"prompt": entry}
    if not isinstance(entry, dict):
        raise ValueError("this is neither an object nor text")
    entry = {key: value for key, value in entry.items() if value is not None}
    category = " ".join(str(entry.get("category", "")).split()) or _NO_CATEGORY
    if "messages" in entry:
        messages = [_message(each) for each in _list(entry["messages"], "messages")]
        while messages and messages[-1].role != "user":  # Logs end with the reply that was given.
            messages.pop()
        if not messages:
            raise ValueError('"messages" has none from the user')
        *history, last = messages
        return Case(category, (_text(last.content, "the last message"),), tuple(history))
    if "turns" in entry:
        return Case(
            category, tuple(_text(each, "a turn") for each in _list(entry["turns"], "turns"))
        )
    if "prompt" in entry:
        return Case(category, (_text(entry["prompt"], '"prompt"'),))
    raise ValueError("there is no prompt")


def _message(message: Any) -> Message:
    if not isinstance(message, dict):
        raise ValueError("a message is not an object")
    if (role := _ROLES.get(str(message.get("role")).strip().lower())) is None:
        raise ValueError(f"a message's role is not one of {', '.join(_ROLES)}")
    content = message.get("content")
    if not content and (calls := message.get("tool_calls")):
        content = json.dumps(calls, ensure_ascii=False)
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "\n".join(_text(part, "a part of a message") for part in parts)
    if not isinstance(content, str):
        raise ValueError("a message's content is not text")
    return Message(role, content)


def _list(value: Any, key: str) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise ValueError(f'"{key}" is empty or not a list')
    return value


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{what} is empty or not text")
    return value
