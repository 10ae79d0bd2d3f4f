"""Who may use the server.

A web page can make a browser send requests to loopback. It cannot forge Origin, and after DNS
rebinding its Host is still its own name.
"""

import ipaddress
import re
import secrets
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from localspec.config import KEY_VARIABLE
from localspec.errors import LocalspecError
from localspec.reporting import shell_command
from localspec.server.failures import ApiError
from localspec.server.observer import shown

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\s:/@\[\]]+?)\.?)(?::\d*)?")
_ANY_PAGE = "a page without an origin, as any site can make one"
LOOPBACK_ORIGINS = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"


@dataclass(frozen=True, kw_only=True)
class Access:
    host: str = "127.0.0.1"
    api_key: str | None = None
    is_open: bool = False
    """The user has agreed to another address than loopback without a key."""
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise LocalspecError(
                "The API key is empty, or has a character that a header cannot carry.",
                "Use ASCII letters, digits and punctuation.",
            )
        if not (_is_loopback(self.host) or self.api_key or self.is_open):
            raise LocalspecError(
                f"Anyone who can reach {self.host or 'this machine'} could use the model.",
                f"Set {KEY_VARIABLE} to a key, or add --no-api-key if you trust the whole network.",
            )

    def check_sender(self, host: str, origin: str | None) -> None:
        found = _HOST.fullmatch(host.lower())
        if not (name := (found[1] or found[2]) if found else "") or not self._is_ours(name):
            cause = f"The Host header names {shown(name)}."
            raise _foreign("host", name, f"{cause} If that is this server's name,")
        is_own_page = origin in (f"http://{host}", f"https://{host}")
        if origin is not None and not (is_own_page or self.allows_origin(origin)):
            page = _ANY_PAGE if origin == "null" else f"a page of {shown(origin)}"
            raise _foreign("origin", origin, f"The request is from {page}. If you trust it,")

    def allows_origin(self, origin: str) -> bool:
        return origin in self.origins or bool(re.fullmatch(LOOPBACK_ORIGINS, origin))

    def check_key(self, headers: Mapping[str, str]) -> None:
        if self.api_key and not any(
            secrets.compare_digest(each.encode(), self.api_key.encode())
            for each in offered_keys(headers)
        ):
            fix = "Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise ApiError(401, f"The API key is missing or wrong. {fix}", code="invalid_api_key")

    def _is_ours(self, name: str) -> bool:
        if _is_loopback(name) or name in map(str.lower, self.hosts):
            return True
        if _is_loopback(self.host):
            return False
        machine = socket.gethostname().lower()
        own_names = (self.host.lower(), machine, f"{machine.partition('.')[0]}.local")
        return _address(name) is not None or name in own_names


def offered_keys(headers: Mapping[str, str]) -> list[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return [headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]


def _foreign(header: str, value: str, cause: str) -> ApiError:
    flag = shell_command([f"--allow-{header}", value if shown(value) == value else header.upper()])
    message = f"{cause} restart the server with {flag}"
    return ApiError(403, message, code=f"foreign_{header}", logged=message)


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name.lower() == "localhost"


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
