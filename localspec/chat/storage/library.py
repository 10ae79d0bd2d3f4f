"""The saved chats in the home folder."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain, count, islice
from pathlib import Path
from typing import NamedTuple

from localspec.chat.conversation import Conversation
from localspec.chat.storage.image_files import with_images
from localspec.chat.storage.saved import SavedChat, read_chat
from localspec.chat.storage.transcript import SUFFIXES
from localspec.chat.typed_text import as_message
from localspec.errors import LocalspecError
from localspec.store import typed_lines
from localspec.store.home import home, user_path

_RECALLED_CHATS, _RECALLED_CHARACTERS = 32, 100_000  # These add about 0.1 s to the start.


class ListedChat(NamedTuple):
    path: Path
    changed: datetime
    chat: SavedChat
    """Its images have not been read."""

    @property
    def title(self) -> str:
        turns = self.chat.conversation.turns
        words = (turns[0].own_words or ", ".join(turns[0].files)) if turns else ""
        return " ".join(words[:1000].split())


def chats_folder() -> Path:
    return home() / "chats"


def cache_folder(chat: Path) -> Path:
    return home() / "chat-caches" / chat.stem


def chat_path(name: str) -> Path:
    """A bare name is a file in the home folder's chats; anything else is a path."""
    if name.lower().endswith((".json", ".jsonl", *SUFFIXES)) or "/" in name or "\\" in name:
        return user_path(name)
    return chats_folder() / f"{name}.json"


def unused_path() -> Path:
    """Name a chat after this moment."""
    stamp = datetime.now().strftime("%Y-%m-%d-%H%M%S")
    names = chain([stamp], (f"{stamp}-{number}" for number in count(2)))
    return next(path for path in map(chat_path, names) if not os.path.lexists(path))


def find_chat(name: str) -> Path:
    """The start of a name will do, if only one chat has it."""
    path = chat_path(name)
    if path.parent != chats_folder() or os.path.lexists(path):
        return path
    begun = [each for each, _ in _files() if each.stem.lower().startswith(name.lower())]
    if len(begun) != 1:
        cause = f"{len(begun)} saved chats begin with" if begun else "No saved chat is named"
        raise LocalspecError(f'{cause} "{name}".', "`localspec chats` lists them.")
    return begun[0]


def listed_chats() -> Iterator[ListedChat]:
    """The latest comes first. A damaged chat is passed over."""
    for path, changed in _files():
        with suppress(LocalspecError):
            yield ListedChat(path, changed, read_chat(path, with_pixels=False))


def saved_names() -> list[str]:
    return [path.stem for path, _ in _files()]


def recent_answers() -> list[str]:
    """Return as many as are quick to read, the latest first."""
    answers, room = list[str](), _RECALLED_CHARACTERS
    for listed in islice(listed_chats(), _RECALLED_CHATS):
        for turn in reversed(listed.chat.conversation.turns):
            if (room := room - len(turn.answer)) < 0:
                return answers
            answers.append(turn.answer)
    return answers


def delete_chat(path: Path) -> None:
    """Its images and its cache go too, and so do its questions from what the Up key recalls."""
    if path.parent != chats_folder():
        cause = f"{path} is not among the chats in the home folder."
        raise LocalspecError(cause, "Give a name from `localspec chats`.")
    with suppress(LocalspecError):
        turns = read_chat(path, with_pixels=False).conversation.turns
        asked = {turn.own_words for turn in turns}
        typed_lines.forget(lambda line: as_message(line) in asked)
    remove_files(path)


def delete_all() -> None:
    for path, _ in _files():
        remove_files(path)
    typed_lines.forget(lambda line: True)


def remove_files(path: Path) -> None:
    with with_images(path, Conversation()):
        path.unlink(missing_ok=True)
    shutil.rmtree(cache_folder(path), ignore_errors=True)


def _files() -> list[tuple[Path, datetime]]:
    files = []
    with suppress(OSError):
        for path in chats_folder().glob("*.json"):
            with suppress(OSError):
                if path.is_file() and path.stem.strip("."):
                    files.append((path, datetime.fromtimestamp(path.stat().st_mtime).astimezone()))
    return sorted(files, key=lambda each: each[1], reverse=True)
