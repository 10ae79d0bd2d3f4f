"""The socket, and uvicorn on a thread of its own."""

import errno
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from localspec.errors import LocalspecError

_GRACE_SECONDS = 3  # for the last words to reach the clients


class Listener:
    """A listener binds at once, so that a port in use is found before a model is loaded.

    Until `serving`, connections are refused, which tells a client to try again.
    """

    def __init__(self, host: str, port: int) -> None:
        try:
            self._socket = _bound(host, port)
        except (OSError, UnicodeError) as error:
            is_port = getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES)
            reason = getattr(error, "strerror", None) or "that is no host name"
            raise LocalspecError(
                f"Cannot listen on {host}, port {port}: {reason}.",
                "Choose another --port." if is_port else "Give --host an address of this machine.",
            ) from error
        address, self.port = self._socket.getsockname()[:2]
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{self.port}"

    def close(self) -> None:
        self._socket.close()

    @contextmanager
    def serving(self, app: ASGIApp) -> Iterator[None]:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        server = uvicorn.Server(config)
        self._socket.listen()
        thread = threading.Thread(target=server.run, args=([self._socket],), daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


def _bound(host: str, port: int) -> socket.socket:
    places = socket.getaddrinfo(
        host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )
    family, kind, protocol, _, address = min(places, key=lambda each: each[0] != socket.AF_INET)
    listener = socket.socket(family, kind, protocol)
    try:
        # On Windows, SO_REUSEADDR would let another program take the port.
        reuse = getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR)
        listener.setsockopt(socket.SOL_SOCKET, reuse, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener
