"""This user's running servers: the record that each leaves, and what its owner may ask it."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Literal
from urllib.parse import urlencode, urlsplit

import msgspec
import psutil
from filelock import FileLock, Timeout

from localspec.errors import LocalspecError
from localspec.store.files import Format, private_folder
from localspec.store.home import home
from localspec.store.learned import LearningStatus

OWNER_ROUTES, OWNER_HEADER = "/owner/", "x-localspec-owner"
_ANSWER_SECONDS, _STOP_SECONDS = 30, 60
_FORMAT = Format("localspec-server", 1, private=True)


class ModelStatus(msgspec.Struct, kw_only=True):
    name: str
    """A request names the model so."""
    reference: str
    """The command line names it so."""
    path: str
    backend: str
    context: int
    slots: int
    busy: int
    drafters: list[str]
    reads_images: bool
    memory_bytes: int | None
    """This and its part on GPUs are as planned, and None unless they were asked for."""
    gpu_bytes: int | None
    tokens_per_second: float | None
    """This and the acceptance are those of its latest replies."""
    acceptance: float | None
    unloads_in_seconds: float | None
    """This holds if nothing uses it meanwhile. None means never."""
    learning: LearningStatus | None = None


class ServerStatus(msgspec.Struct, kw_only=True):
    version: str
    default: str | None
    models: list[ModelStatus]
    """These are loaded."""
    activity: str | None
    """This says what is being planned, loaded or unloaded."""


class Unloaded(msgspec.Struct):
    name: str
    outcome: Literal["unloaded", "in_use", "not_loaded"]
    """A model that is in use goes as soon as it no longer is."""


class RunningServer(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    key: str | None
    """This is the API key, if clients need one."""
    pid: int
    owner_key: str
    """Only who can read the record knows this, so it opens the owner's routes."""

    @property
    def port(self) -> int | None:
        return urlsplit(self.url).port

    def status(self, *, with_memory: bool = False) -> ServerStatus:
        """A model's memory may take a second to work out, the first time."""
        answer = self._ask("GET", "status", **({"memory": "1"} if with_memory else {}))
        return msgspec.json.decode(answer, type=ServerStatus)

    def unload(self, model: str) -> Unloaded | None:
        """Give a name or an absolute path. None means that the server has no such model."""
        answer = self._ask("POST", "unload", model=model)
        return msgspec.json.decode(answer, type=Unloaded | None)

    def stop(self) -> None:
        """Return once its process has ended, and so has freed its memory."""
        with suppress(psutil.NoSuchProcess):
            process, deadline = psutil.Process(self.pid), time.monotonic() + _STOP_SECONDS
            self._ask("POST", "stop")
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    cause = f"The server at {self.url} is still stopping."
                    raise LocalspecError(cause, f"Wait for it, or end process {self.pid}.")
                time.sleep(0.02)

    def _ask(self, method: str, route: str, **query: str) -> bytes:
        """No proxy is used, and no redirection is followed."""
        path, headers = (
            f"{OWNER_ROUTES}{route}?{urlencode(query, errors='replace')}",
            {OWNER_HEADER: self.owner_key},
        )
        try:
            with closing(
                HTTPConnection(urlsplit(self.url).netloc, timeout=_ANSWER_SECONDS)
            ) as link:
                link.request(method, path, headers=headers)
                body = (response := link.getresponse()).read()
            if response.status != 200:
                raise HTTPException(f"status {response.status}")
        except (OSError, HTTPException) as error:
            cause = f"The server at {self.url} does not answer ({error})."
            raise LocalspecError(cause, f"Try again, or end process {self.pid}.") from error
        return body


@contextmanager
def recorded(server: RunningServer) -> Iterator[None]:
    """The system frees the lock however the process ends, and the record is then void."""
    path = private_folder(home() / "servers") / f"{os.getpid()}-{secrets.token_hex(6)}.json"
    with ExitStack() as stack:
        stack.callback(_remove, path)
        stack.enter_context(_lock_of(path))
        _FORMAT.write(path, msgspec.structs.asdict(server))
        yield


def running_servers() -> list[RunningServer]:
    """List them by port. Ask again for each use, since another program may take a free port."""
    found = []
    for path in (home() / "servers").glob("*.json"):
        with suppress(OSError, psutil.Error, msgspec.ValidationError):
            if not _is_held(path):
                _remove(path)
            elif _listens(server := msgspec.convert(_FORMAT.read(path), RunningServer)):
                found.append(server)
    return sorted(found, key=lambda server: (server.port, server.url))


def _lock_of(record: Path) -> FileLock:
    return FileLock(record.with_suffix(".lock"), thread_local=False)


def _is_held(record: Path) -> bool:
    try:
        with _lock_of(record).acquire(blocking=False):
            return False
    except Timeout:
        return True


def _listens(server: RunningServer) -> bool:
    """The lock's holder may be on another machine, or in a container, that shares the folder."""
    links = psutil.Process(server.pid).net_connections("tcp")
    return any(it.status == psutil.CONN_LISTEN and it.laddr.port == server.port for it in links)


def _remove(record: Path) -> None:
    with suppress(OSError):
        record.unlink(missing_ok=True)
        record.with_suffix(".lock").unlink(missing_ok=True)
