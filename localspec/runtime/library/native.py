"""llama.cpp's process-wide state: start-up and its log."""

import ctypes
import functools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import llama_cpp

from localspec.errors import LocalspecError
from localspec.runtime.library import aborts, kernels
from localspec.runtime.library.symbols import bound
from localspec.runtime.library.turns import current_chore

VERSION: str = llama_cpp.__version__

_ERROR_LEVEL = 4  # ggml's number; llama_cpp's own logger has the levels in another order

log = logging.getLogger("localspec.llama")
_step_errors, _chore_errors = deque[str](maxlen=32), deque[str](maxlen=32)
log_watchers: list[Callable[[str], None]] = []
"""These functions see each line first, on the thread that logs it."""


def _errors() -> deque[str]:
    """A load must not take the error of a step that fails beside it, nor the step the load's."""
    return _chore_errors if current_chore.get() else _step_errors


def _on_log(level: int, text: bytes, _user_data: object) -> None:
    line = text.decode(errors="replace").strip()
    for watcher in log_watchers:
        watcher(line)
    if level == _ERROR_LEVEL:
        _errors().append(line)
    log.debug("%s", line)


def _on_abort(message: bytes) -> None:
    text = message.decode(errors="replace")
    aborts.report(
        text, is_out_of_memory=any("out of memory" in each for each in (text, *_errors()))
    )


# These must outlive every native call.
log_callback = llama_cpp.llama_log_callback(_on_log)
_abort_callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_on_abort)


@functools.cache
def start() -> None:
    llama_cpp.llama_log_set(log_callback, ctypes.c_void_p())
    bound("ggml_set_abort_callback", ctypes.c_void_p, ctypes.c_void_p)(_abort_callback)
    llama_cpp.llama_backend_init()
    kernels.in_use()


def take_error() -> str:
    """Return the first error since the last call. Later ones only repeat that it failed."""
    first = errors[0] if (errors := _errors()) else "no reason given"
    errors.clear()
    return first.split(": ", 1)[-1].removeprefix("error loading model: ").rstrip(".")


def check(status: int) -> None:
    if status:
        raise LocalspecError(
            f"llama.cpp failed to evaluate a batch (status {status}): {take_error()}.",
            "If memory is short, lower --ctx or --gpu-layers.",
        )


def means_out_of_memory(error: str) -> bool:
    return any(word in error.lower() for word in ("alloc", "memory"))


@contextmanager
def captured_log() -> Iterator[list[str]]:
    lines: list[str] = []
    log_watchers.append(lines.append)
    try:
        yield lines
    finally:
        log_watchers.remove(lines.append)
