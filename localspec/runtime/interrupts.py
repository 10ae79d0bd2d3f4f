"""Ctrl-C as a flag, for code that must not be stopped halfway."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Within the block, Ctrl-C sets the event instead of raising KeyboardInterrupt.

    Raised inside a native callback, the exception would be printed and lost. Raised inside a
    step, it could leave a drafter's index half updated.
    """
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return
    previous = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
