"""The keyboard while a reply streams."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from localspec.runtime.interrupts import deferred_interrupt
from localspec.ui.terminal.console import make_console


@contextmanager
def watching_keys(toggle_tint: Callable[[], None]) -> Iterator[Callable[[], bool]]:
    """Yield a function that handles waiting keys and says whether Ctrl-C was among them.

    Nothing is echoed, which would tear the meter. Other keys are kept for the next prompt.
    """
    with deferred_interrupt() as interrupted:
        if not _owns_keyboard():
            yield interrupted.is_set
            return

        from prompt_toolkit.input import create_input
        from prompt_toolkit.input.typeahead import store_typeahead
        from prompt_toolkit.keys import Keys

        keyboard = create_input()

        def poll() -> bool:
            for press in keyboard.read_keys():
                if press.key == Keys.ControlC:
                    interrupted.set()
                elif press.key == Keys.ControlT:
                    toggle_tint()
                else:
                    store_typeahead(keyboard, [press])
            return interrupted.is_set()

        with keyboard.raw_mode():
            yield poll


def bracket_pastes(*, on: bool) -> None:
    """Have the terminal mark a paste, even one that comes while the editor is not reading."""
    if sys.platform != "win32" and _owns_keyboard() and os.environ.get("TERM") != "dumb":
        with suppress(OSError):  # The terminal is gone.
            print("\x1b[?2004h" if on else "\x1b[?2004l", end="", flush=True)


def terminal_restorer() -> Callable[[], None]:
    """Return a function that brings back the echo and the cursor, for an exit with no clean-up."""
    modes = None
    if sys.platform != "win32" and _owns_keyboard():
        import termios

        modes = termios.tcgetattr(sys.stdin)

    def restore() -> None:
        if sys.platform != "win32" and modes:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
        bracket_pastes(on=False)
        for stderr in (False, True):
            make_console(stderr=stderr).show_cursor()

    return restore


def _owns_keyboard() -> bool:
    """A pager may be reading our output, and in the background reading keys would stop us."""
    if sys.stdin is None or not (sys.stdin.isatty() and sys.stdout.isatty()):
        return False
    try:
        return sys.platform == "win32" or os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:
        return False
