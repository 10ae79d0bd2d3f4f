"""Lending this machine's devices to another, through llama.cpp's RPC server."""

import ipaddress
import socket
from concurrent.futures import wait
from contextlib import closing

import psutil

from localspec.errors import LocalspecError
from localspec.plan.hardware import limits
from localspec.reporting import Reporter, format_memory
from localspec.runtime import devices, rpc
from localspec.server.listener import Listener

_POLL_SECONDS = 0.05


def lend_devices(
    host: str, port: int, memory: int | None, threads: int | None, reporter: Reporter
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

    server = rpc.lend(lent, f"{address}:{port}", threads or limits.default_threads(), most_free)
    while not (wait([server], _POLL_SECONDS).done or _is_listening(port)):
        pass
    if not server.done():
        if not ipaddress.ip_address(address).is_loopback:
            reporter.notice(
                "RPC has no authentication: whoever can reach this port can run code here, and "
                "can read the model's inputs on their way."
            )
        offered = (f"{it.name} ({format_memory(min(it.free, most_free()))})" for it in lent)
        name = socket.gethostname() if address == "0.0.0.0" else address
        reporter.notice(
            f"Lending {', '.join(offered)}. Add this flag:", command=f"--rpc {name}:{port}"
        )
    while not wait([server], 1).done:  # On Windows, Ctrl-C does not end a longer wait.
        pass
    raise LocalspecError(f"The server on port {port} has stopped.", "--verbose shows its log.")


def _is_listening(port: int) -> bool:
    own = psutil.Process().net_connections("tcp4")
    return any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in own)
