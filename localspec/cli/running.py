"""What surrounds every command: its streams, its log and its exit status."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer

from localspec.errors import LocalspecError

if TYPE_CHECKING:
    from localspec.ui.reporter import TerminalReporter

FAILED, INTERRUPTED = 1, 130


@contextmanager
def command(*, yes: bool = False, verbose: bool = False) -> Iterator["TerminalReporter"]:
    from localspec.ui.reporter import TerminalReporter
    from localspec.ui.terminal import show_error

    _prepare_streams()
    # The Hub client warns of each retry. What matters of that arrives as an exception.
    os.environ.setdefault("HF_HUB_VERBOSITY", "warning" if verbose else "critical")
    if verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("localspec").setLevel(logging.DEBUG)
    reporter = TerminalReporter(assume_yes=yes)
    try:
        yield reporter
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None
    except BrokenPipeError:
        # The reader has all it wants. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (LocalspecError, OSError) as error:
        if verbose:
            raise
        show_error(reporter.console, _explained(error))
        raise typer.Exit(FAILED) from None


def print_json(result: object) -> None:
    import json

    print(json.dumps(result), flush=True)


def _explained(error: LocalspecError | OSError) -> LocalspecError:
    if isinstance(error, LocalspecError):
        return error
    place = f": {error.filename}" if error.filename else ""
    return LocalspecError(
        f"{error.strerror or error}{place}.",
        "Check the path, its permissions and the free disk space, and run the command again.",
    )


def _prepare_streams() -> None:
    """Pipes and files get UTF-8 whatever the locale, and no character is an error."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
