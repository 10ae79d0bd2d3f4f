"""Requests to a server, which never go through a proxy and never follow a redirection."""

import json
import queue
import re
import socket
import ssl
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Self, TypeVar
from urllib.parse import urlsplit

import msgspec

from localspec.config import KEY_VARIABLE
from localspec.engine.events import Cancelled
from localspec.errors import LocalspecError
from localspec.reporting import MIB, Reporter

T = TypeVar("T")
_USUAL_PORT = 8080
_CONNECT_SECONDS, _POLL_SECONDS, _UNSAID_SECONDS = 10.0, 0.05, 2.0
_SILENT_SECONDS = 120.0  # A response that has begun has a sign of life every few seconds.
_LONGEST_LINE = 32 * MIB
_FIXES = {
    401: f"Set {KEY_VARIABLE} to the server's key.",
    413: "Images count in every turn, so /clear the chat, or go on with --no-server.",
}


class ServerGoneError(LocalspecError):
    """A server cannot be reached, or has stopped in the middle of a response."""


class Connection:
    def __init__(self, url: str, key: str | None, reporter: Reporter) -> None:
        self.url, self._place, self._reporter = url, urlsplit(url), reporter
        self._headers = {"content-type": "application/json"}
        self._headers |= {"authorization": f"Bearer {key}"} if key else {}

    @classmethod
    def to_host(cls, host: str, key: str | None, reporter: Reporter) -> Self:
        """Take a name or an address, with a port or without, or a URL."""
        if key and not re.fullmatch("[!-~]+", key):
            cause = f"{KEY_VARIABLE} has a character that a header cannot carry."
            raise LocalspecError(cause, _FIXES[401])
        with suppress(ValueError):
            is_url = "://" in host
            place = urlsplit(url := host if is_url else f"http://{host}")
            is_plain = re.fullmatch(r"https?://[\w.:\[\]/~%-]+", url, re.ASCII | re.IGNORECASE)
            if is_plain and place.hostname:
                port = "" if place.port is not None or is_url else f":{_USUAL_PORT}"
                path = place.path.rstrip("/").removesuffix("/v1")
                return cls(f"{place.scheme}://{place.netloc}{port}{path}", key, reporter)
        fix = f"Give NAME, NAME:PORT or a URL. A key goes in {KEY_VARIABLE}."
        raise LocalspecError("--host is not the address of a server.", fix)

    def ask(self, route: str, body: object, kind: type[T]) -> T:
        def read(record: object) -> T:
            return msgspec.convert(record, kind)

        with closing(self.stream(route, body, read, lambda: False)) as records:
            return next(record for record in records if record is not None)

    def stream(
        self, route: str, body: object, read: Callable[[object], T], cancelled: Cancelled
    ) -> Generator[T | None, None, None]:
        """Yield each line's record, or None after a moment without one. Close it after the last.

        It ends by itself only when it is `cancelled`.
        """
        due: float | None = time.monotonic() + _UNSAID_SECONDS
        with self._receiving(route, body) as lines:
            while not cancelled():
                try:
                    line = lines.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    if due and time.monotonic() > due:
                        due = None
                        self._reporter.notice("Waiting for the server, which is loading or busy.")
                    yield None
                    continue
                due = None
                yield self._record(line, read)

    def _record(self, line: tuple[int, bytes] | Exception, read: Callable[[object], T]) -> T:
        if isinstance(line, Exception):
            reason = getattr(line, "strerror", None) or line
            cause = f"The server at {self.url} does not answer ({reason})."
            raise ServerGoneError(cause, "Check that it runs, and try again.") from line
        status, data = line
        with suppress(ValueError, RecursionError):
            match record := json.loads(data):
                case {"error": {"code": "shutting_down"}}:
                    cause = f"The server at {self.url} is shutting down."
                    raise ServerGoneError(cause, "Try again.")
                case {"error": {"message": str(message), "code": code}} if code or status != 404:
                    said = f"{message} {_FIXES[status]}" if status in _FIXES else message
                    raise LocalspecError(f"The server at {self.url} says:", said)
                case _ if status == 200:
                    return read(record)
        cause = f"What answers at {self.url} is not this version of localspec (status {status})."
        raise LocalspecError(cause, "Check the address, or run the same version on both ends.")

    @contextmanager
    def _receiving(
        self, route: str, body: object
    ) -> Iterator[queue.SimpleQueue[tuple[int, bytes] | Exception]]:
        """A thread waits for the server, so that this one can watch the keyboard."""
        lines: queue.SimpleQueue[tuple[int, bytes] | Exception] = queue.SimpleQueue()
        data, has_left = json.dumps(msgspec.to_builtins(body)).encode(), threading.Event()

        def receive() -> None:
            try:
                with closing(self._connected()) as link:
                    resources.callback(_hang_up, wire := link.sock)
                    if has_left.is_set():
                        return
                    with self._response(link, route, data) as response:
                        wire.settimeout(_SILENT_SECONDS)
                        while line := response.readline(_LONGEST_LINE):
                            if line.strip():
                                lines.put((response.status, line))
                        if response.status != 200:
                            lines.put((response.status, b""))
                raise HTTPException("it has closed the connection")
            except (OSError, HTTPException, ValueError) as error:
                lines.put(error)

        with ExitStack() as resources:
            threading.Thread(target=receive, daemon=True).start()
            try:
                yield lines
            finally:
                has_left.set()

    def _connected(self) -> HTTPConnection:
        link = HTTPConnection(self._place.netloc, timeout=_CONNECT_SECONDS)
        if self._place.scheme == "https":
            import truststore

            context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            link = HTTPSConnection(self._place.netloc, timeout=_CONNECT_SECONDS, context=context)
        link.connect()
        link.sock.settimeout(None)  # A model may take minutes to load.
        return link

    def _response(self, link: HTTPConnection, route: str, data: bytes) -> HTTPResponse:
        with suppress(ConnectionError):  # A refusal may come before the body has all been sent.
            link.request("POST", self._place.path + route, data, self._headers)
        return link.getresponse()


def _hang_up(wire: socket.socket) -> None:
    """The server then stops the reply, and the thread that reads it wakes."""
    with suppress(OSError):
        wire.shutdown(socket.SHUT_RDWR)
