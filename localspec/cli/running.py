"""What surrounds every command: its streams, its log and its exit status."""

import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from localspec.errors import LocalspecError
from localspec.runtime.interrupts import Terminated, unwinding_on_termination

if TYPE_CHECKING:
    from rich.console import Console

    from localspec.ui.terminal.reporter import TerminalReporter

FAILED, INTERRUPTED = 1, 130


@contextmanager
def command(
    *, yes: bool = False, verbose: bool = False, needs_runtime: bool = True
) -> Iterator["TerminalReporter"]:
    from localspec.runtime.library import aborts
    from localspec.setup.first_use import set_up_if_missing
    from localspec.ui.terminal.console import PrintableFormatter, is_closed_pipe, show_error
    from localspec.ui.terminal.keys import terminal_restorer
    from localspec.ui.terminal.reporter import TerminalReporter

    _prepare_streams()
    # The Hub client warns of each retry. What matters of that arrives as an exception.
    os.environ.setdefault("HF_HUB_VERBOSITY", "warning" if verbose else "critical")
    os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS_WARNING", "1")  # We keep one copy either way.
    log = logging.getLogger("localspec")
    if verbose:
        handler = logging.StreamHandler()
        handler.setFormatter(PrintableFormatter())
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
    reporter = TerminalReporter(assume_yes=yes)
    restore = terminal_restorer()
    aborts.handler = partial(_fail_at_once, reporter.console, restore)
    try:
        with unwinding_on_termination():
            if needs_runtime:
                set_up_if_missing(reporter)
            yield reporter
        sys.stdout.flush()
    except Terminated as ending:
        with suppress(Exception):  # The terminal may be gone.
            restore()
            sys.stdout.flush()
        signal.raise_signal(ending.number)  # The caller learns what ended the process.
        raise
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None
    except typer.Exit:
        raise
    except Exception as error:
        is_output_lost = not _flush_or_drop_output()
        if is_closed_pipe(error, sys.stdout):  # The reader has all it wants.
            return
        log.debug("The command failed.", exc_info=True)
        if is_output_lost and isinstance(error, OSError):
            cause = f"Cannot write to standard output: {error.strerror}."
            error = LocalspecError(cause, "Free some space there, or send the output elsewhere.")
        show_error(reporter.console, error)
        raise typer.Exit(FAILED) from None


def print_json(result: object) -> None:
    import json

    print(json.dumps(result), flush=True)


def print_result(record: object, text: str, *, as_json: bool) -> None:
    from localspec.ui.terminal.console import printable

    if as_json:
        print_json(record)
    else:
        print(printable(text), flush=True)


def print_verbatim(text: str) -> None:
    """A file or a pipe gets the very text. A terminal gets no control characters."""
    from localspec.ui.terminal.console import printable

    if sys.stdout.isatty():
        print(printable(text).removesuffix("\n"), flush=True)
    else:
        sys.stdout.buffer.write(text.encode(errors="replace"))


def _fail_at_once(console: "Console", restore: Callable[[], None], error: LocalspecError) -> None:
    """llama.cpp is about to abort, and the thread that called it will never return."""
    from localspec.ui.terminal.console import show_error

    try:
        restore()
        console.line()
        show_error(console, error)
    finally:
        os._exit(FAILED)


def _prepare_streams() -> None:
    """Pipes and files get UTF-8 whatever the locale, and no character is an error."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # closed before we started
            setattr(sys, name, stream := Path(os.devnull).open("w"))  # noqa: SIM115
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")


def _flush_or_drop_output() -> bool:
    """Output that cannot be written would make Python complain again at exit."""
    from localspec.ui.terminal.console import silence

    try:
        sys.stdout.flush()
    except OSError:
        silence(sys.stdout)
        return False
    return True
