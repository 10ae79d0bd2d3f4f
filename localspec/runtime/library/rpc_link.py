"""A connection to a worker that has a key. llama.cpp's RPC has none, so both ends relay its bytes.

The client greets, the worker sends a random challenge, and the client answers with its HMAC under
the key. The key itself never crosses the network, and nothing is encrypted.
"""

import hmac
import os
import secrets
import socket
import threading
from contextlib import suppress
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.store.files import replacing
from localspec.store.home import home
from localspec.store.text import read_text

KEY_VARIABLE, ANSWER_SECONDS = "LOCALSPEC_RPC_KEY", 10
_GREETING = b"localspec-rpc-1\n"  # llama.cpp's own server hangs up on this.
_ADMITTED, _REFUSED, _BYTES = b"y", b"n", 32
_SHORTEST_KEY = 16  # Whoever overhears a challenge can try keys at leisure.
# A machine that vanishes sends no reset, so the kernel has to ask after it.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
# It does not ask while data is unacknowledged, and Linux would resend that for a quarter of an
# hour. This limit must outlast a slow worker's batch, during which it reads nothing.
_KEEP_ALIVE["TCP_USER_TIMEOUT"] = 300_000  # ms


def key_path() -> Path:
    return home() / "worker-key"


def own_key(*, may_create: bool) -> str | None:
    """Without the variable, it is the one that this user's workers on this machine have."""
    if not (key := os.environ.get(KEY_VARIABLE, "").strip()):
        if may_create and not key_path().exists():
            with replacing(key_path(), private=True) as scratch:
                scratch.write_text(secrets.token_hex(16) + "\n")
        if not key_path().exists():
            return None
        key = read_text(key_path()).strip()
    if len(key) < _SHORTEST_KEY:
        cause = f"A worker's key needs at least {_SHORTEST_KEY} characters."
        raise LocalspecError(cause, f"Set {KEY_VARIABLE} to a longer, random one.")
    return key


def open_link(worker: str) -> socket.socket | None:
    """Return None if the worker asks for no key. It then speaks llama.cpp's protocol itself."""
    host, _, port = worker.rpartition(":")
    with socket.socket() as link:
        link.settimeout(ANSWER_SECONDS)
        link.connect((host, int(port)))
        link.sendall(_GREETING)
        if len(challenge := _receive(link, _BYTES)) < _BYTES:
            return None
        key = own_key(may_create=False)
        link.sendall(_answer(key or "", challenge))
        if (verdict := _receive(link, 1)) == _REFUSED:
            raise LocalspecError(
                f"The RPC worker at {worker} {'has another' if key else 'needs its'} key.",
                f"Set {KEY_VARIABLE} to the key that it named when it started.",
            )
        if verdict != _ADMITTED:
            raise TimeoutError
        return link.dup()


def has_key(link: socket.socket, key: str) -> bool:
    link.settimeout(ANSWER_SECONDS)
    if _receive(link, len(_GREETING)) != _GREETING:
        return False
    link.sendall(challenge := secrets.token_bytes(_BYTES))
    if not (is_right := hmac.compare_digest(_receive(link, _BYTES), _answer(key, challenge))):
        link.sendall(_REFUSED)
    return is_right


def admit(link: socket.socket) -> None:
    link.sendall(_ADMITTED)


def relay(link: socket.socket, local: socket.socket) -> None:
    """Carry bytes both ways, until llama.cpp closes its `local` end."""
    keep_alive(link)
    for each in (link, local):
        each.settimeout(None)
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    (inward := threading.Thread(target=_carry, args=(link, local), daemon=True)).start()
    _carry(local, link)
    for each in (link, local):
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
    inward.join()


def keep_alive(link: socket.socket) -> None:
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in _KEEP_ALIVE.keys() & vars(socket).keys():
        link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEP_ALIVE[name])


def _carry(source: socket.socket, sink: socket.socket) -> None:
    buffer = memoryview(bytearray(2**20))
    with suppress(OSError):
        while count := source.recv_into(buffer):
            sink.sendall(buffer[:count])
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _answer(key: str, challenge: bytes) -> bytes:
    return hmac.digest(os.fsencode(key), _GREETING + challenge, "sha256")


def _receive(link: socket.socket, count: int) -> bytes:
    data = b""
    with suppress(ConnectionError):
        while len(data) < count and (more := link.recv(count - len(data))):
            data += more
    return data
