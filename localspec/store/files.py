"""Files that appear whole or not at all, and JSON documents that name their format."""

import errno
import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from localspec.reporting import Reporter

_SCRATCH, _ABANDONED_SECONDS = ".localspec-{}.tmp", 3600
_PRIVATE_FILE, _PRIVATE_FOLDER = 0o600, 0o700


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds.

    A file that is there keeps its mode and its links. A new one that is `private` is for the user
    alone, and so is any scratch that holds private text.
    """
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    for abandoned in path.parent.glob(_SCRATCH.format("*")):  # by a process that was killed
        with suppress(OSError):
            if time.time() - abandoned.stat().st_mtime > _ABANDONED_SECONDS:
                abandoned.unlink()
    scratch = path.with_name(_SCRATCH.format(f"{os.getpid()}-{uuid.uuid4().hex[:12]}"))
    try:
        scratch.touch(_PRIVATE_FILE if private else 0o666, exist_ok=False)
        yield scratch
        _take_place(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch(folder: Path) -> None:
    """Delete the copies that killed processes left there, however lately."""
    import psutil

    for scratch in folder.glob(_SCRATCH.format("*")):
        writer = re.match(r"\.localspec-(\d{1,9})-", scratch.name)
        if not (writer and psutil.pid_exists(int(writer[1]))):
            scratch.unlink(missing_ok=True)


def _take_place(scratch: Path, path: Path) -> None:
    if not path.exists():
        put_in_place(scratch, path)
    elif not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    elif path.is_file() and path.stat().st_nlink == 1:
        shutil.copymode(path, scratch)
        put_in_place(scratch, path)
    else:  # A hard link or a device would not survive a renaming.
        shutil.copyfile(scratch, path)


def private_folder(path: Path) -> Path:
    """Make the folder, and shut other users out of it and of all that it already holds."""
    path.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
    with suppress(PermissionError):  # Some file systems have no modes.
        path.chmod(path.stat().st_mode & _PRIVATE_FOLDER)
    return path


def open_private(path: Path, mode: str) -> IO[bytes]:
    return open(path, f"{mode}b", opener=partial(os.open, mode=_PRIVATE_FILE))


def put_in_place(finished: Path, path: Path) -> None:
    """A file's content reaches the disk before its name does, in case the power fails."""
    with finished.open("rb+") as file:
        os.fsync(file.fileno())
    finished.replace(path)


def name_for(subject: str | bytes, length: int = 20) -> str:
    data = subject.encode(errors="backslashreplace") if isinstance(subject, str) else subject
    return hashlib.sha256(data).hexdigest()[:length]


@contextmanager
def exclusive(
    lock_path: Path, reporter: Reporter, *, work: str = "fetching this model"
) -> Iterator[None]:
    """Keep other processes out of the block, saying so when we are the one kept out."""
    lock = FileLock(lock_path)  # It makes the folder.
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        reporter.notice(f"Another process is {work}. Waiting for it.")
        held = lock.acquire()
    with held:
        yield


@dataclass(frozen=True)
class Format:
    """This is a kind of JSON document. A new `version` needs a migration from every earlier one."""

    name: str
    version: int
    private: bool = False
    """A private document holds what the user wrote."""

    def write(self, path: Path, fields: dict[str, Any]) -> None:
        document = {"format": self.name, "version": self.version, **fields}
        text = json.dumps(document, indent=1, ensure_ascii=False) + "\n"
        with replacing(path, private=self.private) as scratch:
            # A lone surrogate, as in an undecodable file name, becomes its own JSON escape.
            scratch.write_text(text, encoding="utf-8", errors="backslashreplace")

    def read(self, path: Path) -> dict[str, Any] | None:
        try:
            document = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError):
            return None
        if not isinstance(document, dict):
            return None
        label = document.pop("format", None), document.pop("version", None)
        return document if label == (self.name, self.version) else None
