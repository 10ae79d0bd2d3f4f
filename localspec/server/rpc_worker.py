"""Lending this machine's devices to another, through llama.cpp's RPC server."""

import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from functools import partial

import psutil

from localspec.errors import LocalspecError
from localspec.plan.hardware import limits
from localspec.reporting import Reporter, format_memory
from localspec.runtime.library import devices, rpc, rpc_link
from localspec.runtime.library.rpc_link import KEY_VARIABLE
from localspec.server.transport.listener import Listener

_POLL_SECONDS, _LOOPBACK = 0.05, "127.0.0.1"
_MOST_CALLERS, _MOST_INTRUSIONS = 64, 20

_Start = Callable[[str, int], Future[None]]


def lend_devices(
    host: str,
    port: int,
    memory: int | None,
    threads: int | None,
    reporter: Reporter,
    *,
    keyed: bool,
) -> None:
    """Serve until Ctrl-C."""
    with closing(Listener(host, port)) as trial:  # llama.cpp would not say why it cannot listen.
        port = trial.port
    try:
        address = socket.gethostbyname(host)
    except OSError:
        raise LocalspecError(f"{host} has no IPv4 address.", "RPC works only over IPv4.") from None
    lent = devices.gpus() or (devices.cpu(),)
    shares_ram = not devices.gpus() or lent[0].integrated

    def most_free() -> int:
        return min(memory or 2**62, limits.ram()[1] if shares_ram else 2**62)

    start = partial(_listening, rpc.lender(lent, threads or limits.default_threads(), most_free))
    if key := rpc_link.own_key(may_create=True) if keyed else None:
        server = _Gate(key, start, reporter).open(address, port)
        place = KEY_VARIABLE if os.environ.get(KEY_VARIABLE) else rpc_link.key_path()
        note = f"Its key is in {place}. On another machine, set {KEY_VARIABLE} to that key."
    else:
        server = start(address, port)
        note = "Without a key, whoever can reach this port can run code here."
    if not server.done():
        offered = (f"{it.name} ({format_memory(min(it.free, most_free()))})" for it in lent)
        name = socket.gethostname() if address == "0.0.0.0" else address
        reporter.notice(note)
        reporter.notice(
            f"Lending {', '.join(offered)}. Add this flag:", command=f"--rpc {name}:{port}"
        )
    while not wait([server], 1).done:  # On Windows, Ctrl-C does not end a longer wait.
        pass
    raise LocalspecError(f"The server on port {port} has stopped.", "--verbose shows its log.")


class _Gate:
    """A gate relays one client at a time, if that has the key, to llama.cpp's server on loopback.

    Other users of this machine can reach that server too. Once it has accepted one of them, it is
    stopped before it reads a byte, and another takes its place.
    """

    def __init__(self, key: str, start: _Start, reporter: Reporter) -> None:
        self._key, self._start, self._reporter = key, start, reporter
        self._turn, self._callers = threading.Lock(), threading.Semaphore(_MOST_CALLERS)
        self._local, self._port, self._intrusions = socket.socket(), 0, 0
        self._stopped = Future[None]()

    def open(self, address: str, port: int) -> Future[None]:
        """The result arrives only if it fails."""
        rpc.guard_servers(self._is_our_connection, self._replace_server)
        self._start_server()
        listener = socket.create_server((address, port))
        threading.Thread(target=self._take_callers, args=(listener,), daemon=True).start()
        return self._stopped

    def _start_server(self) -> None:
        with closing(Listener(_LOOPBACK, 0)) as trial:
            self._port = trial.port
        server = self._start(_LOOPBACK, self._port)
        server.add_done_callback(lambda _: self._stopped.set_result(None))

    def _take_callers(self, listener: socket.socket) -> None:
        while self._callers.acquire():
            try:
                threading.Thread(
                    target=self._serve, args=listener.accept()[:1], daemon=True
                ).start()
            except OSError:
                self._callers.release()

    def _serve(self, link: socket.socket) -> None:
        with link, suppress(OSError):
            if rpc_link.has_key(link, self._key) and self._turn.acquire(
                timeout=rpc_link.ANSWER_SECONDS
            ):
                try:
                    with socket.socket() as self._local:
                        self._local.bind((_LOOPBACK, 0))
                        self._local.connect((_LOOPBACK, self._port))
                        with suppress(OSError):  # Its end is then found by the relay.
                            rpc_link.admit(link)
                        rpc_link.relay(link, self._local)
                finally:
                    self._turn.release()
        self._callers.release()

    def _is_our_connection(self) -> bool:
        own = psutil.Process().net_connections("tcp4")
        callers = {it.raddr for it in own if it.raddr and it.laddr == (_LOOPBACK, self._port)}
        return self._local.fileno() >= 0 and callers == {self._local.getsockname()}

    def _replace_server(self) -> None:
        self._reporter.notice("A program on this machine tried to get round the key, and failed.")
        with suppress(OSError):  # A client may be waiting for the old one.
            self._local.shutdown(socket.SHUT_RDWR)
        self._intrusions += 1
        if self._intrusions < _MOST_INTRUSIONS:
            self._start_server()
        else:
            self._stopped.set_result(None)


def _listening(start: Callable[[str], Future[None]], address: str, port: int) -> Future[None]:
    server = start(f"{address}:{port}")
    while not (wait([server], _POLL_SECONDS).done or _is_listening(port)):
        pass
    return server


def _is_listening(port: int) -> bool:
    own = psutil.Process().net_connections("tcp4")
    return any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in own)
