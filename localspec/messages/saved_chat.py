"""The file of a saved chat. docs/files.md describes its fields."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from localspec.errors import LocalspecError
from localspec.messages.conversation import Conversation, Turn
from localspec.messages.image_files import file_name, read_image, with_images
from localspec.messages.images import LEFT_OUT
from localspec.sampling import SETTING_NAMES, checked
from localspec.store.files import Format
from localspec.store.records import JsonRecord, folded, json_records
from localspec.store.text import read_text

_FORMAT = Format("localspec-chat", 1, private=True)
_SHAPE = 'A saved chat holds "messages", each with a "role" and a "content".'


class Setup(msgspec.Struct, frozen=True, omit_defaults=True):
    """A chat goes on with these. Its file may have none of them."""

    model: str = ""
    drafts: tuple[str, ...] = ()
    settings: dict[str, Any] = {}
    context: int = 0
    forgotten: int = 0
    """So many of the oldest turns had been dropped from a context of that size."""
    automatic: bool = False
    """The user did not save it by name, so it may change."""


class SavedChat(NamedTuple):
    conversation: Conversation
    setup: Setup


def save_chat(chat: SavedChat, path: Path) -> None:
    conversation, setup = chat
    if not setup.automatic and path.exists() and not is_our_chat(path):
        raise LocalspecError(f"{path} exists and is not a saved chat.", "Choose another name.")
    system = conversation.system
    messages = [] if system is None else [{"role": "system", "content": system}]
    records = [*messages, *(record for turn in conversation.turns for record in _records(turn))]
    with saving_to(path), with_images(path, conversation):
        _FORMAT.write(path, msgspec.to_builtins(setup) | {"messages": records})


def is_our_chat(path: Path) -> bool:
    return path.is_file() and _FORMAT.read(path) is not None


def is_chat_document(value: object) -> bool:
    return isinstance(value, dict) and value.get("format") == _FORMAT.name


def check_version(document: dict[str, Any], path: Path) -> None:
    if isinstance(version := document.get("version"), int) and version > _FORMAT.version:
        raise LocalspecError(
            f"{path} was saved by a newer localspec (format {version}).", "Upgrade to open it."
        )


@contextmanager
def saving_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"Cannot write {path}: {error.strerror}."
        raise LocalspecError(cause, "Choose another place.") from error


def read_chat(
    path: Path, *, with_pixels: bool = True, notice: Callable[[str], None] = lambda message: None
) -> SavedChat:
    conversation, (messages, document) = Conversation(), _messages(path)
    turns, previous = conversation.turns, ""
    for number, record in enumerate(messages, 1):
        message, place = folded(record.value), f"{record.place}, message {number}"
        role, content, reasoning = _fields(message, place)
        if role == "system" and number == 1:
            conversation.system = content
        elif role == "user" and previous == "user":
            question = f"{turns[-1].question}\n\n{content}"
            turns[-1] = replace(turns[-1], question=question, typed=None)
        elif role == "user":
            turns.append(_asked(message, path if with_pixels else None))
        elif role == "assistant" and previous == "user":
            turns[-1] = replace(turns[-1], answer=content, reasoning=reasoning)
        else:
            raise LocalspecError(
                f'{place}: the role "{role}" cannot come here.',
                "After an optional system message, user and assistant take turns.",
            )
        previous = role
    setup, unread = _setup(document if is_chat_document(document) else {})
    if unread:
        notice(f"Going on without the {', '.join(unread)} of {path.name}, which makes no sense.")
    return SavedChat(conversation, setup)


def _records(turn: Turn) -> list[dict[str, Any]]:
    images = [{"name": image.name, "file": file_name(image)} for image in turn.images]
    question = {"role": "user", "content": turn.question}
    attached = {"files": turn.files, "typed": turn.typed} if turn.files else {}
    return [
        question | attached | ({"images": images} if images else {}),
        {"role": "assistant", "content": turn.answer}
        | ({"reasoning": turn.reasoning} if turn.reasoning else {}),
    ]


def _asked(message: dict[str, Any], path: Path | None) -> Turn:
    """Images are read from beside `path`. One that is gone leaves a placeholder."""
    turn = Turn(message["content"])
    match message:
        case {"files": list(files), "typed": str(typed)}:
            turn = replace(turn, files=tuple(map(str, files)), typed=typed)
    if path and isinstance(listed := message.get("images"), list):
        images = [read_image(path, folded(each)) for each in listed]
        lost = f"{LEFT_OUT}\n" * images.count(None)
        turn = replace(turn, question=lost + turn.question, images=tuple(filter(None, images)))
    return turn


def _setup(document: dict[str, Any]) -> tuple[Setup, list[str]]:
    """Also name the fields and settings that make no sense. Each costs only itself."""
    unread, values = list[str](), {}
    for field in (each for each in msgspec.structs.fields(Setup) if each.name in document):
        try:
            values[field.name] = msgspec.convert(document[field.name], field.type, strict=False)
        except msgspec.ValidationError:
            unread.append(field.name)
    stored = folded(values.get("settings", {}))
    known = {name: stored[name] for name in SETTING_NAMES if name in stored}
    values["settings"] = checked(known, unread.append)
    return Setup(**values), unread


def _messages(path: Path) -> tuple[list[JsonRecord], dict[str, Any]]:
    """Read our own document, a bare list of messages, or one message a line."""
    records = list(json_records(read_text(path), path))
    if len(records) == 1 and isinstance(records[0].value, list):
        if not records[0].value:
            return [], {}
        records = [JsonRecord(each, str(path)) for each in records[0].value]
    match [folded(record.value) for record in records]:
        case [{"messages": list(messages)} as document]:
            check_version(document, path)
            return [JsonRecord(each, str(path)) for each in messages], document
        case [{"role": _}, *_] | [{"content": _}, *_]:
            return records, {}
    raise LocalspecError(f"{path} is not a saved chat.", _SHAPE)


def _fields(message: object, place: str) -> tuple[str, str, str]:
    match message:
        case {"role": str(role), "content": str(content), **others}:
            reasoning = others.get("reasoning") or others.get("reasoning_content") or ""
            return role.strip().lower(), content, str(reasoning)
    raise LocalspecError(f"{place}: its role or its content is missing, or is not text.", _SHAPE)
