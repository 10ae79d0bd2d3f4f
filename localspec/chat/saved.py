"""Conversations on disk."""

from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from localspec.chat.conversation import Conversation, Turn
from localspec.errors import LocalspecError
from localspec.store.files import Format
from localspec.store.home import home, user_path
from localspec.store.records import Record, json_records
from localspec.store.text import read_text

_FORMAT = Format("localspec-chat", 1)
_RECALLED_CHATS, _RECALLED_CHARACTERS = 32, 100_000  # These add about 0.1 s to the start.
_SHAPE = 'A saved chat holds "messages", each with a "role" and a "content".'


def chat_path(name: str) -> Path:
    """A bare name is a file in the home folder's chats; anything else is a path."""
    if name.lower().endswith((".json", ".jsonl")) or "/" in name or "\\" in name:
        return user_path(name)
    return home() / "chats" / f"{name or datetime.now().strftime('%Y-%m-%d-%H%M%S')}.json"


def saved_names() -> list[str]:
    files = (home() / "chats").glob("*.json")
    return [file.stem for file in sorted(files, key=lambda file: -file.stat().st_mtime)]


def recent_answers() -> list[str]:
    """Return as many as are quick to read, the latest first. A damaged chat is passed over."""
    answers, room = list[str](), _RECALLED_CHARACTERS
    with suppress(OSError):
        for name in saved_names()[:_RECALLED_CHATS]:
            with suppress(LocalspecError):
                for turn in reversed(load_chat(home() / "chats" / f"{name}.json").turns):
                    if (room := room - len(turn.answer)) < 0:
                        return answers
                    answers.append(turn.answer)
    return answers


def save_chat(conversation: Conversation, model: str, path: Path) -> None:
    if path.exists() and _FORMAT.read(path) is None:
        raise LocalspecError(f"{path} exists and is not a saved chat.", "Choose another name.")
    messages = [
        {"role": message.role, "content": message.content}
        | ({"reasoning": message.reasoning} if message.reasoning else {})
        for message in conversation.messages()
    ]
    try:
        _FORMAT.write(path, {"model": model, "messages": messages})
    except OSError as error:
        raise LocalspecError(
            f"Cannot write {path}: {error.strerror}.", "Choose another place."
        ) from error


def load_chat(path: Path) -> Conversation:
    conversation = Conversation()
    turns, previous = conversation.turns, ""
    for number, message in enumerate(_messages(path), 1):
        role, content, reasoning = _fields(message, number)
        if role == "system" and number == 1:
            conversation.system = content
        elif role == "user" and previous == "user":
            turns[-1] = Turn(f"{turns[-1].question}\n\n{content}")
        elif role == "user":
            turns.append(Turn(content))
        elif role == "assistant" and previous == "user":
            turns[-1] = replace(turns[-1], answer=content, reasoning=reasoning)
        else:
            raise LocalspecError(
                f'{message.place}, message {number}: the role "{role}" cannot come here.',
                "After an optional system message, user and assistant take turns.",
            )
        previous = role
    return conversation


def _messages(path: Path) -> list[Record]:
    """Read our own document, a bare list of messages, or one message a line."""
    records = list(json_records(read_text(path), path))
    if len(records) == 1 and isinstance(records[0].value, list):
        if not records[0].value:
            return []
        records = records[0].items()
    match [record.value for record in records]:
        case [{"messages": list()} as document]:
            version = document.get("version")
            if isinstance(version, int) and version > _FORMAT.version:
                raise LocalspecError(
                    f"{path} was saved by a newer localspec (format {version}).",
                    "Upgrade to open it.",
                )
            return records[0].inside("messages").items()
        case [{"role": _}, *_] | [{"content": _}, *_]:
            return records
    raise LocalspecError(f"{path} is not a saved chat.", _SHAPE)


def _fields(message: Record, number: int) -> tuple[str, str, str]:
    match message.value:
        case {"role": str(role), "content": str(content)} as fields:
            reasoning = fields.get("reasoning") or fields.get("reasoning_content") or ""
            return role.strip().lower(), content, str(reasoning)
    raise LocalspecError(
        f"{message.place}, message {number}: its role or its content is missing, or is not text.",
        _SHAPE,
    )
