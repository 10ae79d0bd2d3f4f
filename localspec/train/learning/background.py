"""Staying out of the way: work in short pieces, a child process that stops at once, and rests."""

import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

import psutil

T = TypeVar("T")
Work = Generator[float, None, T]
"""This yields after each short piece of work, with the seconds until the next is due."""

_LOWEST_PRIORITY, _WAIT_SECONDS = 19, 0.02
_LOOK_SECONDS, _LONGEST_REST = 2.0, 3.0  # in batches
_IDLE_LOAD = 0.1  # The system's own chores take this much of a core.
# A suspended process cannot notice that its parent is gone, so another does that for it.
_WATCHDOG = "import os, sys; sys.stdin.read(); os.kill(int(sys.argv[1]), 9)"


class BackgroundProcess:
    """It runs a module at the lowest priority, and ends however this process does."""

    def __init__(self, module: str, given: bytes) -> None:
        """The module reads `given` from its standard input."""
        # In a group of its own it gets no Ctrl-C. A session of its own would undo its niceness.
        apart: dict[str, Any] = {"process_group": 0}
        if sys.platform == "win32":
            apart = {"creationflags": subprocess.CREATE_NO_WINDOW | subprocess.IDLE_PRIORITY_CLASS}
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **apart,
        )
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(self._child.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            **apart,
        )
        if sys.platform != "win32":
            with suppress(psutil.Error):
                psutil.Process(self._child.pid).nice(_LOWEST_PRIORITY)
        self._lines, self._is_suspended = deque([b""], maxlen=1), False
        self._talker = threading.Thread(target=self._talk, args=(given,), daemon=True)
        self._talker.start()

    @property
    def last_line(self) -> str:
        return self._lines[-1].decode(errors="replace").strip()

    @property
    def status(self) -> int | None:
        """This is None until the process has ended and all of its output is read."""
        return None if self._talker.is_alive() else self._child.poll()

    def set_suspended(self, is_suspended: bool) -> None:
        if is_suspended == self._is_suspended or self._child.returncode is not None:
            return
        self._is_suspended = is_suspended
        with suppress(psutil.Error):
            child = psutil.Process(self._child.pid)
            # On Windows, a virtual environment's Python only starts the real one.
            for process in (child, *(child.children() if sys.platform == "win32" else ())):
                process.suspend() if is_suspended else process.resume()

    def close(self) -> None:
        with self._watchdog:
            self._watchdog.kill()
        self._child.kill()
        threading.Thread(target=self._child.wait).start()  # Freeing its memory may take a while.

    def _talk(self, given: bytes) -> None:
        assert self._child.stdin and self._child.stdout
        with suppress(OSError), self._child.stdin:
            self._child.stdin.write(given)
        with self._child.stdout:
            for line in self._child.stdout:
                self._lines.append(line)


class Throttle:
    """A model's threads cannot lower their priority for a while, so they rest instead."""

    def __init__(self, threads: int) -> None:
        self._threads, self._crowding = threads, 0.0
        self._looked = time.monotonic(), _others_seconds()

    def rest_after(self, seconds: float) -> float:
        """Return how long to rest after a batch, by how much other programs want its cores."""
        (then, before), now = self._looked, time.monotonic()
        if now - then >= _LOOK_SECONDS:
            self._looked = now, _others_seconds()
            wanted = (self._looked[1] - before) / (now - then) + self._threads - _IDLE_LOAD
            self._crowding = min(max(0.0, wanted - (os.cpu_count() or 1)) / self._threads, 1.0)
        return _LONGEST_REST * self._crowding * seconds


def on_another_thread(function: Callable[[], T]) -> Work[T]:
    """It may read and allocate while requests are served. Closing this waits for it."""
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(function)
        while wait([result], _WAIT_SECONDS).not_done:
            yield 0
    yield 0  # A request may have come during the last wait.
    return result.result()


def is_on_battery() -> bool:
    with suppress(AttributeError, OSError):  # Not every system can tell.
        return (battery := psutil.sensors_battery()) is not None and battery.power_plugged is False
    return False


def _others_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.system - time.process_time())
