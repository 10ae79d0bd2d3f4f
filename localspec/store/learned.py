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
MOST_REPLIES_KEPT, MOST_TOKENS_KEPT, MOST_INVENTED_KEPT = 4096, 2**21, 2**19
_OWN, _INVENTED = "replies", "invented"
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
    speedups: dict[str, Annotated[float, Meta(gt=0)]] = {}
    """These drafters, which are not learned, wrote it so many times as fast as plain decoding."""


class HeadVerdict(Struct, frozen=True):
    head: int = 0
    """The head of this round is the fastest. 0 means that none has beaten the usual drafters."""
    gain: float | None = None
    """By an estimate, replies are so many times as fast with that head as with those."""


class LearningProgress(Struct, frozen=True, kw_only=True):
    """This says how far the rounds of one head have come."""

    rounds: int = 0
    samples: int = 0
    """The latest round had so many of the features' samples."""
    newest: int = 0
    """It also had the replies that were kept up to this time."""
    acceptance: float = 0.0
    """After it, a draft's first token was right so often on the held-out replies."""
    stalls: int = 0
    """So many rounds in a row have not raised that."""
    verdicts: dict[str, HeadVerdict] = {}
    """There is one for each set of drafters that heads were compared with, the latest last."""

    @property
    def latest(self) -> HeadVerdict:
        return next(reversed(self.verdicts.values()), HeadVerdict())


class LearningStatus(Struct, frozen=True, kw_only=True):
    replies: int
    rounds: int
    gain: float | None
    activity: str


def is_owners(salt: str) -> bool:
    """A chat's requests have no salt."""
    return not salt or salt.startswith(OWNER)


def learned_folder() -> Path:
    return home() / "learned"


class HeadFolder:
    """This holds the features of one head, its weights in training, and the heads that have won."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.start, self.journal = path / "start.gguf", path / "journal.npy"
        self._record = path / "progress.json"

    def head(self, number: int) -> Path:
        return self.path / f"head-{number}.gguf"

    def progress(self) -> LearningProgress:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(_PROGRESS.read(self._record), LearningProgress)
        return LearningProgress()

    def note(self, progress: LearningProgress) -> None:
        _PROGRESS.write(self._record, msgspec.to_builtins(progress))

    def remove_heads_besides(self, progress: LearningProgress) -> None:
        winners = {self.head(verdict.head) for verdict in progress.verdicts.values()}
        for path in set(self.path.glob("head-*.gguf")) - winners:
            with suppress(OSError):  # On Windows, another process may hold it.
                path.unlink()


class KeptReplies:
    """Each reply is a file, so several processes may add to them, and a kill spoils only one."""

    def __init__(self, folder: Path, *, invented: bool = False) -> None:
        """The target's replies to `invented` prompts lie apart from the user's own."""
        self.folder, self._files = folder, folder / (_INVENTED if invented else _OWN)
        self._most_tokens = MOST_INVENTED_KEPT if invented else MOST_TOKENS_KEPT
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

    @property
    def next_time(self) -> int:
        """Some clocks are too coarse to tell two replies apart."""
        return max([time.time_ns(), *(it.time + 1 for it in self.replies[-1:])])

    def require_readable(self) -> None:
        """Learning would write over what a newer localspec has kept."""
        records = [(_PROGRESS, path) for path in self.folder.glob("*/progress.json")]
        for kind, path in [(_MODEL, self._record), *records]:
            if path.exists() and kind.read(path) is None:
                fix = "Upgrade localspec, or run `localspec learned --clear`."
                raise LocalspecError(f"{path} is damaged, or from a newer localspec.", fix)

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
        while len(self.replies) > MOST_REPLIES_KEPT or tokens > self._most_tokens:
            oldest = self.replies.pop(0)
            tokens -= len(oldest.prompt) + len(oldest.reply)
            (self._files / f"{oldest.time:020}.json").unlink(missing_ok=True)

    @property
    def latest_head(self) -> HeadFolder:
        """Before any round, this has no progress."""
        return next(reversed(head_folders(self.folder.name)), HeadFolder(self.folder))


def head_folders(model: str = "*") -> list[HeadFolder]:
    """List those of one model's folder or of all, the longest unchanged first."""
    paths = (it for it in learned_folder().glob(f"{model}/*/") if it.name not in (_OWN, _INVENTED))
    return [HeadFolder(path) for path in sorted(filter(Path.is_dir, paths), key=os.path.getmtime)]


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
