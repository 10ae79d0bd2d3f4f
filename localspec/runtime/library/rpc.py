"""llama.cpp's RPC backend: the devices of other machines, and lending this one's."""

import ctypes
import functools
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import psutil

from localspec.errors import LocalspecError
from localspec.runtime.library import aborts, devices, native, rpc_link
from localspec.runtime.library.devices import Device
from localspec.runtime.library.symbols import bound

_POINTER, _SIZE, _TEXT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p
_GetMemory = ctypes.CFUNCTYPE(None, _POINTER, ctypes.POINTER(_SIZE), ctypes.POINTER(_SIZE))
_GET_MEMORY_SLOT = 2  # among the function pointers that a ggml device begins with


def all_devices(workers: Sequence[str]) -> list[Device]:
    """Workers come first, so that the logits need not cross the network."""
    return [*(device for worker in workers for device in connect(worker)), *devices.gpus()]


@functools.cache
def connect(worker: str) -> tuple[Device, ...]:
    """A worker serves one client at a time, and it is ours from here until the process ends."""
    add_server = _function("ggml_backend_rpc_add_server", _POINTER, _TEXT)
    if not 0 < (port := int(worker.rpartition(":")[2])) < 2**16:
        raise LocalspecError(f"{worker} has no such port.", "A port is from 1 to 65535.")
    native.take_error()
    with ExitStack() as while_connecting:
        try:
            link = rpc_link.open_link(worker)
            endpoint = while_connecting.enter_context(_relayed(worker, link)) if link else worker
            registry = _on_a_thread(add_server, endpoint.encode()).result(rpc_link.ANSWER_SECONDS)
        except TimeoutError:
            fix = "A worker serves one client at a time. Check that none has it, and the address."
            raise LocalspecError(f"The RPC worker at {worker} does not answer.", fix) from None
        except (OSError, UnicodeError):
            registry = None
        if not registry:
            cause = f"No RPC worker answers at {worker}."
            if (reason := native.take_error())[:1].isdigit():
                cause = (
                    f"The RPC worker at {worker} speaks another version of the protocol, {reason}."
                )
            fix = "Run this version's `localspec worker --host ADDRESS` there."
            raise LocalspecError(cause, fix)
        aborts.workers.append(worker)
        count = bound("ggml_backend_reg_dev_count", _SIZE, _POINTER)(registry)
        get = bound("ggml_backend_reg_dev_get", _POINTER, _POINTER, _SIZE)
        # The connection stays open for as long as this backend, which is never freed.
        bound("ggml_backend_dev_init", _POINTER, _POINTER, _TEXT)(get(registry, 0), None)
    _keep_alive(port)
    return tuple(replace(devices.describe(get(registry, at)), name=worker) for at in range(count))


@contextmanager
def _relayed(worker: str, first: socket.socket) -> Iterator[str]:
    """Yield an address on loopback, at which llama.cpp reaches the worker. It connects twice."""

    def carry() -> None:
        with suppress(OSError, LocalspecError):
            with first, _own_caller(listener) as local:
                rpc_link.relay(first, local)
            with _own_caller(listener) as local:
                if second := rpc_link.open_link(worker):
                    with second:
                        rpc_link.relay(second, local)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=carry, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def _own_caller(listener: socket.socket) -> socket.socket:
    """Another user of this machine must not get the use of our key."""
    while True:
        caller, address = listener.accept()
        if any(each.laddr == address for each in psutil.Process().net_connections("tcp4")):
            return caller
        caller.close()


def lender(
    lent: Sequence[Device], threads: int, most_free: Callable[[], int]
) -> Callable[[str], Future[None]]:
    """Return what serves these devices at an address. Each reports at most `most_free` bytes.

    A result arrives only if the server fails.
    """
    start = _function("ggml_backend_rpc_start_server", None, _TEXT, _TEXT, _SIZE, _SIZE, _POINTER)
    limits = [_limit_memory(device, most_free) for device in lent]
    handles = (_POINTER * len(lent))(*(device.handle for device in lent))

    def serve(address: str, _kept_alive: object = limits) -> None:
        start(address.encode(), None, threads, len(lent), handles)

    return functools.partial(_on_a_thread, serve)


def guard_servers(admits: Callable[[], bool], on_refusal: Callable[[], None]) -> None:
    """A server logs a line between accepting a client and reading from it, which is where to ask.

    Nothing can make it drop that client, so one that is not admitted ends its thread's work.
    """

    def watch(line: str) -> None:
        if line == "Accepted client connection":
            with suppress(Exception):
                if admits():
                    return
            try:
                on_refusal()
            finally:
                threading.Event().wait()

    native.log_watchers.append(watch)


def _limit_memory(device: Device, most_free: Callable[[], int]) -> object:
    """ggml's CPU device calls all of the RAM free, and a client would plan for that."""
    slot = _POINTER.from_address(device.handle + _GET_MEMORY_SLOT * ctypes.sizeof(_POINTER))
    original = _GetMemory(slot.value or 0)

    def get_memory(handle: int, free: Any, total: Any) -> None:
        original(handle, free, total)
        free[0] = min(free[0], most_free())

    slot.value = ctypes.cast(callback := _GetMemory(get_memory), _POINTER).value
    return callback


def _function(name: str, result: Any, *arguments: Any) -> Any:
    native.start()
    if not (registry := bound("ggml_backend_reg_by_name", _POINTER, _TEXT)(b"RPC")):
        raise LocalspecError("This llama.cpp has no RPC backend.", "Run `localspec setup --rpc`.")
    find = bound("ggml_backend_reg_get_proc_address", _POINTER, _POINTER, _TEXT)
    return ctypes.CFUNCTYPE(result, *arguments)(find(registry, name.encode()))


def _on_a_thread(function: Callable[..., Any], *arguments: object) -> Future[Any]:
    """Nothing stops a native call, and an executor would wait for it at exit."""
    future = Future[Any]()
    threading.Thread(target=lambda: future.set_result(function(*arguments)), daemon=True).start()
    return future


def _keep_alive(port: int) -> None:
    for connection in psutil.Process().net_connections("tcp4"):
        if connection.raddr and connection.raddr.port == port and connection.fd >= 0:
            with (
                suppress(OSError),
                socket.fromfd(connection.fd, socket.AF_INET, socket.SOCK_STREAM) as same,
            ):
                rpc_link.keep_alive(same)
