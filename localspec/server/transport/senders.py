"""Telling clients apart, so that none can confirm another's text from a cache or a reply's speed.

Two requests are one sender's if they have the same origin, key and address, and if on this machine
they come from the same user.
"""

import ipaddress
import os
import re
import secrets
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from starlette.requests import Request

from localspec.server.transport.access import LOOPBACK_ORIGINS, offered_keys
from localspec.store.caches import UNKNOWN_SENDER
from localspec.store.files import name_for
from localspec.store.learned import OWNER

_Address = tuple[str, int]
_CONNECTIONS_KEPT = 1024
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


class Senders:
    def __init__(
        self, notice: Callable[[str], None], key: str | None = None, *, marks_owner: bool = False
    ) -> None:
        """The server's own `key` tells no clients apart, and `launch` has a new one each time."""
        self._notice, self._key, self._marks_owner = notice, key, marks_owner
        self._users: OrderedDict[int, tuple[_Address, str]] = OrderedDict()

    def salt_for(self, request: Request, own_salt: str) -> str:
        """A request's `cache_salt` divides its sender further. This may take milliseconds."""
        client, server = request.scope["client"], _plain(request.scope["server"])
        host = _plain(client)[0]
        is_local = host == server[0] or ipaddress.ip_address(host).is_loopback
        user = self._user(client, server) if is_local else None
        own_key, bearer = offered_keys(request.headers)
        other = request.headers.get("authorization", "")  # such as a proxy's Basic credentials
        keys = sorted({own_key, bearer or other} - {"", self._key})
        salt = name_for(ascii((request.headers.get("origin"), keys, host, user, own_salt)), 32)
        if self._marks_owner and user == _own_user() and not own_salt and _is_direct(request):
            return OWNER + salt
        return UNKNOWN_SENDER + salt if user and user.startswith(UNKNOWN_SENDER) else salt

    def _user(self, client: _Address, server: _Address) -> str:
        """A connection whose user cannot be found shares with no other.

        A port is soon another's, so a connection is known by the object that holds its address.
        """
        if (known := self._users.get(id(client))) is None:
            if not (user := user_of(_plain(client), server)):
                self._notice("A client's user is not known, so its cache ends with its connection.")
            known = self._users[id(client)] = client, user or UNKNOWN_SENDER + secrets.token_hex()
            if len(self._users) > _CONNECTIONS_KEPT:
                self._users.popitem(last=False)
        return known[1]


def user_of(client: _Address, server: _Address) -> str | None:
    """Return who owns the client's end of a TCP connection within this machine."""
    with suppress(OSError, psutil.Error):
        return (_from_linux if sys.platform == "linux" else _from_psutil)(client, server)
    return None


def _own_user() -> str:
    """Spell it as `user_of` does."""
    return str(os.geteuid()) if sys.platform == "linux" else psutil.Process().username()


def _is_direct(request: Request) -> bool:
    """The owner's proxy passes on others' requests, and the owner's browser those of any site."""
    headers = request.headers
    origin, own_page = headers.get("origin"), f"http://{headers.get('host')}"
    is_own = origin is None or origin == own_page or re.fullmatch(LOOPBACK_ORIGINS, origin)
    return bool(is_own) and not any(name in headers for name in _PROXY_HEADERS)


def _plain(address: _Address) -> _Address:
    """A socket for IPv6 has its own spelling of an IPv4 address."""
    return address[0].removeprefix("::ffff:"), address[1]


def _from_linux(client: _Address, server: _Address) -> str | None:
    """An IPv6 socket may hold an IPv4 connection. A closed one has no inode, and seems root's."""
    for table, mapping in (("tcp", ""), ("tcp6", "" if ":" in client[0] else "::ffff:")):
        ends = " ".join(_in_hex(mapping + host, port) for host, port in (client, server))
        with Path("/proc/net", table).open() as lines:
            for fields in (line.split() for line in lines if f" {ends} " in line):
                if fields[9] != "0":
                    return fields[7]
    return None


def _in_hex(host: str, port: int) -> str:
    packed = ipaddress.ip_address(host).packed
    words = (int.from_bytes(packed[at : at + 4], sys.byteorder) for at in range(0, len(packed), 4))
    return f"{''.join(f'{word:08X}' for word in words)}:{port:04X}"


def _from_psutil(client: _Address, server: _Address) -> str | None:
    def is_it(*ends: _Address | tuple[()]) -> bool:
        return [_plain(end) for end in ends if end] == [client, server]

    with suppress(psutil.AccessDenied):  # A Mac lists only the connections of one's own processes.
        pids = (it.pid for it in psutil.net_connections("tcp") if is_it(it.laddr, it.raddr))
        return psutil.Process(pid).username() if (pid := next(pids, None)) else None
    for process in reversed(list(psutil.process_iter())):
        with suppress(psutil.Error):
            if any(is_it(it.laddr, it.raddr) for it in process.net_connections("tcp")):
                return process.username()
    return None
