"""What --learn keeps: a folder for each model, with its owner's replies and what they taught."""

import os
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from localspec.errors import LocalspecError
from localspec.store.files import Format, open_private, private_folder
from localspec.store.home import home

OWNER = "!"
"""A server that learns begins the cache salts of its owner's requests so."""
MOST_REPLIES_KEPT, MOST_TOKENS_KEPT = 4096, 2**21
_FORGETTING_SECONDS = 10
_MODEL, _PROGRESS = Format("localspec-learned-model", 1), Format("localspec-learned-head", 1)
_Tokens = Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1)]


class KeptReply(Struct, frozen=True, kw_only=True):
    format: Literal["localspec-kept-reply"] = "localspec-kept-reply"
    version: Literal[1] = 1
    time: int
    """This is in nanoseconds, and names the file."""
    salt: str
    prompt: _Tokens
    reply: _Tokens
    held_out: bool
    """It judges heads, and none trains on it."""
    speedup: float | None = None
    """It was written so many times as fast as a plain reply, unless a learned head drafted it."""


class LearningProgress(Struct, frozen=True, kw_only=True):
    """This says how far the lessons of one head have come."""

    lessons: int = 0
    samples: int = 0
    """The latest lesson had so many of the features' samples."""
    newest: int = 0
    """It also had the replies that were kept up to this time."""
    accepted: float = 0.0
    """After it, so many tokens of a draft were right on the held-out replies."""
    stalls: int = 0
    """So many lessons in a row have not raised that."""
    head: int = 0
    """The head in use came from this lesson. 0 means that none has won."""
    gain: float | None = None
    """By an estimate, replies are so many times as fast with that head as before any lesson."""


class LearningStatus(Struct, frozen=True, kw_only=True):
    replies: int
    lessons: int
    gain: float | None
    activity: str


def is_owners(salt: str) -> bool:
    """A chat's requests have no salt."""
    return not salt or salt.startswith(OWNER)


def learned_folder() -> Path:
    return home() / "learned"


class Course:
    """A course is a folder for the lessons of one head, which is to replace certain drafters."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.start, self.journal = folder / "start.gguf", folder / "journal.npy"

    def head(self, lesson: int) -> Path:
        return self.folder / f"head-{lesson}.gguf"

    def progress(self) -> LearningProgress:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(_PROGRESS.read(self.folder / "progress.json"), LearningProgress)
        return LearningProgress()

    def note(self, progress: LearningProgress) -> None:
        _PROGRESS.write(self.folder / "progress.json", msgspec.structs.asdict(progress))

    def remove_heads_besides(self, lesson: int) -> None:
        for path in set(self.folder.glob("head-*.gguf")) - {self.head(lesson)}:
            with suppress(OSError):  # On Windows, another process may hold it.
                path.unlink()


class KeptReplies:
    """Each reply is a file, so several processes may add to them, and a kill spoils only one."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._files = folder, folder / "replies"
        self._record = folder / "model.json"
        self._known = _MODEL.read(self._record)
        self.replies: list[KeptReply] = []  # the oldest first

    @property
    def model(self) -> str | None:
        """This names the model, unless nothing is kept for it."""
        return (self._known or {}).get("model")

    @property
    def were_deleted(self) -> bool:
        return self._known is not None and self._known != _MODEL.read(self._record)

    def load(self) -> None:
        for path in sorted(self._files.glob("*.json")) if self._known else ():
            with suppress(OSError, msgspec.DecodeError):
                self.replies.append(msgspec.json.decode(path.read_bytes(), type=KeptReply))

    def add(self, reply: KeptReply, model: str) -> None:
        if not (known := self._known or _MODEL.read(self._record)):
            shutil.rmtree(private_folder(self.folder.parent) / self.folder.name, ignore_errors=True)
            _MODEL.write(self._record, known := {"model": model, "id": secrets.token_hex(8)})
        self._known = known
        with open_private(private_folder(self._files) / f"{reply.time:020}.json", "w") as file:
            file.write(msgspec.json.encode(reply))
        self.replies.append(reply)
        tokens = sum(len(it.prompt) + len(it.reply) for it in self.replies)
        while len(self.replies) > MOST_REPLIES_KEPT or tokens > MOST_TOKENS_KEPT:
            oldest = self.replies.pop(0)
            tokens -= len(oldest.prompt) + len(oldest.reply)
            (self._files / f"{oldest.time:020}.json").unlink(missing_ok=True)

    @property
    def latest_course(self) -> Course:
        """Before any lesson, this has no progress."""
        records = sorted(self.folder.glob("*/progress.json"), key=os.path.getmtime)
        return Course(records[-1].parent if records else self.folder)


def kept_for_each_model() -> list[KeptReplies]:
    return [KeptReplies(folder) for folder in sorted(learned_folder().glob("*/"))]


def forget_everything() -> None:
    """A process that learns soon misses its model's record, and lets go of the other files."""
    folder, deadline = learned_folder(), time.monotonic() + _FORGETTING_SECONDS
    while os.path.exists(folder):  # noqa: PTH110
        if time.monotonic() > deadline:
            cause = f"Some files in {folder} cannot be deleted."
            raise LocalspecError(cause, "End your chats, run `localspec stop`, and try again.")
        shutil.rmtree(os.path.realpath(folder), ignore_errors=True)
        time.sleep(0.1)
