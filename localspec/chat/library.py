"""The saved chats in the home folder."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import chain, count, islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from localspec.chat.typed_text import message_text
from localspec.errors import LocalspecError
from localspec.messages.image_files import image_folder
from localspec.messages.saved_chat import SavedChat, Setup, read_chat, save_chat
from localspec.messages.transcript import SUFFIXES, save_transcript
from localspec.store import typed_lines
from localspec.store.caches import chat_caches_folder
from localspec.store.files import remove_scratch
from localspec.store.home import home, user_path

_RECALLED_CHATS, _RECALLED_CHARACTERS = 32, 100_000  # These add about 0.1 s to the start.
_COMMAND = re.compile(r"/[a-z?]+\s*")


class ListedChat(NamedTuple):
    path: Path
    changed: datetime
    chat: SavedChat
    """The chat's images have not been read."""

    @property
    def title(self) -> str:
        turns = self.chat.conversation.turns
        words = (turns[0].own_words or ", ".join(turns[0].files)) if turns else ""
        return " ".join(words[:1000].split())


def chats_folder() -> Path:
    return home() / "chats"


def cache_folder(chat: Path) -> Path:
    return chat_caches_folder() / chat.stem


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


def find_chat(name: str, *, in_full: bool = False) -> Path:
    """Unless a name must be given `in_full`, its start will do if only one chat begins so."""
    fix = "`localspec chats` lists them."
    if not name.strip():
        raise LocalspecError("The chat's name is empty.", fix)
    path = chat_path(name)
    if path.parent != chats_folder() or os.path.lexists(path):
        return path
    begun = [each for each, _ in _files() if each.stem.lower().startswith(name.lower())]
    if len(begun) > 1:
        raise LocalspecError(f'{len(begun)} saved chats begin with "{name}".', fix)
    if not begun or (in_full and begun[0].stem.lower() != name.lower()):
        fix = f"Did you mean {begun[0].stem}?" if begun else fix
        raise LocalspecError(f'No saved chat is named "{name}".', fix)
    return begun[0]


def listed_chats(notice: Callable[[str], None] = lambda message: None) -> Iterator[ListedChat]:
    """The latest chat comes first. A damaged chat is left out, with a notice."""
    for path, changed in _files():
        try:
            yield ListedChat(path, changed, read_chat(path, with_pixels=False))
        except LocalspecError as error:
            notice(f"The chat {path.stem} cannot be opened. {error.cause}")


def saved_names() -> list[str]:
    return [path.stem for path, _ in _files()]


def recent_answers() -> list[str]:
    """Return as many answers as are quick to read, the latest first."""
    answers, room = list[str](), _RECALLED_CHARACTERS
    for listed in islice(listed_chats(), _RECALLED_CHATS):
        for turn in reversed(listed.chat.conversation.turns):
            if (room := room - len(turn.answer)) < 0:
                return answers
            answers.append(turn.answer)
    return answers


def model_title(setup: Setup) -> str:
    return Path(setup.model).stem if Path(setup.model).is_absolute() else setup.model


def save_copy(chat: SavedChat, model: str, path: Path) -> None:
    """Write Markdown, or else a chat that stays as it is when it is reopened."""
    if path.name.lower().endswith(SUFFIXES):
        save_transcript(chat.conversation, model, path)
    else:
        save_chat(chat._replace(setup=msgspec.structs.replace(chat.setup, automatic=False)), path)


def delete_chats(paths: Sequence[Path]) -> None:
    """The chats' images and caches go too, and so do the copies that a killed process left.

    A chat's file does not hold all that was typed in it, such as a question that was taken back.
    So the Up key then recalls only the questions of the chats that remain, and bare commands.
    """
    for path in paths:
        if path.parent != chats_folder():
            cause = f"{path} is not among the chats in the home folder."
            raise LocalspecError(cause, "Give a name from `localspec chats`.")
    for path in paths:
        remove_files(path)
    for folder in (home(), chats_folder()):
        remove_scratch(folder)
    asked = {turn.own_words for each in listed_chats() for turn in each.chat.conversation.turns}
    typed_lines.forget(lambda line: not (message_text(line) in asked or _COMMAND.fullmatch(line)))


def delete_all() -> None:
    delete_chats([path for path, _ in _files()])
    typed_lines.forget(lambda line: True)
    for folder in (*chats_folder().glob("*.json.images"), chat_caches_folder()):
        shutil.rmtree(folder, ignore_errors=True)


def remove_files(path: Path) -> None:
    path.unlink(missing_ok=True)
    for folder in (image_folder(path), cache_folder(path)):
        shutil.rmtree(folder, ignore_errors=True)


def _files() -> list[tuple[Path, datetime]]:
    files = []
    with suppress(OSError):
        for path in chats_folder().glob("*.json"):
            with suppress(OSError):
                if path.is_file() and path.stem.strip("."):
                    files.append((path, datetime.fromtimestamp(path.stat().st_mtime).astimezone()))
    return sorted(files, key=lambda each: each[1], reverse=True)
