"""Prompts and conversations in JSON. Each entry shows its format by its keys."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from localspec.errors import LocalspecError
from localspec.messages.case import Case, Content, NoPromptError, tidy
from localspec.messages.conversation import Message, Role
from localspec.messages.saved_chat import check_version, is_chat_document
from localspec.prompts import columns as known
from localspec.prompts.chatgpt import shown_messages
from localspec.prompts.columns import ChosenColumns, NoColumnError, case_of, normal, placed
from localspec.reporting import listed
from localspec.store.home import shown
from localspec.store.records import JsonRecord, folded, json_records

# Not every template knows tools, so their results arrive as the user's words.
_SPEAKERS: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human", "tool", "function", "observation"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_CONVERSATIONS = ("messages", "conversations", "conversation")
_CLEAR_NAMES = (*known.PROMPT_NAMES, *_CONVERSATIONS, "turns")
_WRAPPERS = ("prompts", "questions", "data", "conversations")
_STRINGS = "JSON texts"
_FORMS = 'Each entry needs "prompt" (text), "turns" (a list of texts) or "messages".'


def read_entries(text: str, path: Path, columns: ChosenColumns) -> Content:
    content, formats, file = Content("JSON"), dict[str, None](), shown(path)
    entries = list(_entries(list(json_records(text, path)), path))
    keys = {key for entry in entries if isinstance(entry.value, dict) for key in entry.value}
    names = _CLEAR_NAMES if any(normal(key) in _CLEAR_NAMES for key in keys) else known.VAGUE_NAMES
    for entry in entries:
        try:
            with content.counting_skips():
                if is_chat_document(document := folded(entry.value)):
                    check_version(document, path)
                name, case = read_entry(entry.value, columns, names)
                place = file + entry.place.removeprefix(str(path))
                content.cases.append(placed(case, place, _outer_fields(entry.value)))
                formats[name] = None
        except (ValueError, LookupError) as error:
            fix = "Pick one with --column NAME." if isinstance(error, LookupError) else _FORMS
            # If the very first entry is no prompt, the file may be JSON of another kind.
            kind = LocalspecError if content.cases else NoColumnError
            raise kind(f"{entry.place}: {error}.", fix) from error
    content.format = " and ".join(formats) or content.format
    content.is_guess = list(formats) in ([], [_STRINGS])
    return content


def _entries(records: list[JsonRecord], path: Path) -> Iterator[JsonRecord]:
    """Open arrays, and an object around one. Messages that stand alone are one conversation."""
    if records and all(_is_message(record.value) for record in records):
        yield JsonRecord([record.value for record in records], records[0].place)
        return
    for value, place in records:
        fields = folded(value) if isinstance(value, dict) else {}
        wrapped = [fields[key] for key in _WRAPPERS if _is_list_of_entries(fields.get(key))]
        is_entry = fields.keys() & {"prompt", "turns", "messages", "instruction"}
        array = wrapped[0] if wrapped and not is_entry else value
        if array == [] or _is_list_of_entries(array):
            for number, entry in enumerate(array, 1):
                yield JsonRecord(entry, f"{place if len(records) > 1 else path}, entry {number}")
        else:
            yield JsonRecord(value, place)


def _outer_fields(entry: object) -> known.Fields:
    """List an entry's fields with those of the request in it, and "images" if a message has any."""
    if not isinstance(entry, dict):
        return [("images", _has_images(entry) or None)]
    fields = {normal(key): value for key, value in entry.items()}
    for request in (fields.get("body"), fields.get("params")):
        if isinstance(request, dict):
            fields = dict(_outer_fields(request)) | fields
    return (fields | ({"images": True} if any(map(_has_images, fields.values())) else {})).items()


def _has_images(messages: object) -> bool:
    for message in map(folded, filter(_is_message, messages)) if isinstance(messages, list) else ():
        parts = content if isinstance(content := message.get("content"), list) else ()
        kinds = (str(part.get("type")) for part in parts if isinstance(part, dict))
        if message.get("images") or any("image" in kind for kind in kinds):
            return True
    return False


def _is_list_of_entries(value: object) -> bool:
    return isinstance(value, list) and bool(value) and not _is_message(value[0])


def _is_message(value: object) -> bool:
    keys = set(folded(value)) if isinstance(value, dict) else set()
    return bool("role" in keys and keys & {"content", "tool_calls"}) or keys >= {"from", "value"}


def read_entry(
    entry: Any, columns: ChosenColumns, names: Sequence[str] = _CLEAR_NAMES
) -> tuple[str, Case]:
    """Return its format too. Raise ValueError if it is malformed, or LookupError for its keys."""
    if isinstance(entry, str):
        return _STRINGS, case_of(entry, ())
    if entry is None or entry in ([], {}):
        raise NoPromptError("an empty entry")
    if isinstance(entry, list):
        entry = {"messages": entry}
    if not isinstance(entry, dict):
        raise ValueError("this is neither an object nor text")
    fields = {normal(key): value for key, value in entry.items()}
    if (chosen := columns.among(list(fields))) is not None:
        return _from_field(list(fields)[chosen], fields)
    match fields:
        case {"mapping": dict()} if "current node" in fields or "title" in fields:
            return "ChatGPT's export", Case.of(shown_messages(folded(entry)))
        case {"body": dict(body)} | {"params": dict(body)} if "custom id" in fields:
            return "OpenAI batch", _from_request(folded(body), fields)
    for name in (*_CONVERSATIONS, "turns", "prompt"):
        if fields.get(name) is not None:
            return _from_field(name, fields)
    names = [name for name in fields if name in names]
    if len(given := [name for name in names if fields[name] is not None] or names[:1]) != 1:
        problem = "several keys may hold the prompt" if given else "there is no prompt"
        raise LookupError(f"{problem}. Its keys are {listed(entry)}")
    return _from_field(given[0], fields)


def _from_field(name: str, fields: dict[str, Any]) -> tuple[str, Case]:
    value, beside = fields[name], [each for each in fields.items() if each[0] != name]
    if value is None or (isinstance(value, str) and name not in (*_CONVERSATIONS, "turns")):
        case = case_of(value or "", beside, _history(fields))
        kind = _STRINGS if name in known.VAGUE_NAMES else "JSON prompts"
        return "Alpaca" if name == "instruction" else kind, case
    if not isinstance(value, list):
        wanted = "a list" if name in (*_CONVERSATIONS, "turns") else "text"
        raise ValueError(f'"{name}" is not {wanted}')
    if name in _CONVERSATIONS or (value and _is_message(value[0])):
        messages = list(map(_message, value))
        system = [] if messages and messages[0].role == "system" else known.system_of(beside)
        case = Case.of([*system, *messages], known.category_of(beside))
        if is_chat_document(fields):  # Its `context` is a number of tokens.
            return "a saved chat", case
        inputs = known.with_inputs("", beside)
        if not any(inputs in each.content for each in messages):
            case = replace(case, turns=(known.with_inputs(case.turns[0], beside),))
        return "ShareGPT" if "from" in folded(value[0]) else "OpenAI messages", case
    if not all(isinstance(turn, str) for turn in value):
        raise ValueError("a turn is not text")
    if not (turns := tuple(filter(None, map(tidy, value)))):
        raise NoPromptError("an empty prompt")
    turns = (known.with_inputs(turns[0], beside), *turns[1:])
    return "JSON prompts", Case(known.category_of(beside), turns, tuple(known.system_of(beside)))


def _from_request(body: dict[str, Any], line: dict[str, Any]) -> Case:
    """Read a request to any of the routes that write text."""
    name = next((each for each in ("messages", "input", "prompt") if body.get(each)), None)
    if name is None or str(line.get("url")).endswith(("embeddings", "moderations")):
        raise NoPromptError("a request for something other than a reply")
    system = body.get("instructions") or body.get("system")
    value = body[name]
    if name == "input" and isinstance(value, list):  # Calls and reasoning are items without a role.
        value = [item for item in value if _is_message(item)]
    return _from_field(name, {name: value, "system": system, "category": line.get("category")})[1]


def _history(fields: dict[str, Any]) -> list[Message]:
    """An entry may have earlier pairs of a question and its answer."""
    messages = []
    for pair in pairs if isinstance(pairs := fields.get("history"), list) else ():
        match pair:
            case [str(question), str(answer)]:
                messages += [Message("user", question), Message("assistant", answer)]
    return messages


def _message(message: Any) -> Message:
    if not isinstance(message := folded(message), dict):
        raise ValueError("a message is not an object")
    speaker = str(message.get("role") or message.get("from")).strip().lower()
    if speaker not in _ROLES:
        raise ValueError(f"a message's role is not one of {', '.join(_ROLES)}")
    content = message.get("content") or message.get("value")
    if not content and (calls := message.get("tool_calls") or message.get("function_call")):
        content = json.dumps(calls, ensure_ascii=False)
    if isinstance(content, list):  # Images and the like have no text.
        parts = (folded(part).get("text") if isinstance(part, dict) else part for part in content)
        content = "\n".join(part for part in parts if isinstance(part, str))
    if not isinstance(content, str | None):
        raise ValueError("a message's content is not text")
    return Message(_ROLES[speaker], content or "")
