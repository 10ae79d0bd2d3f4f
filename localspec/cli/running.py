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
    from localspec.ui.terminal import PrintableFormatter, show_error

    _prepare_streams()
    # The Hub client warns of each retry. What matters of that arrives as an exception.
    os.environ.setdefault("HF_HUB_VERBOSITY", "warning" if verbose else "critical")
    if verbose:
        handler, log = logging.StreamHandler(), logging.getLogger("localspec")
        handler.setFormatter(PrintableFormatter())
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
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
        show_error(reporter.console, error)
        raise typer.Exit(FAILED) from None


def print_json(result: object) -> None:
    import json

    print(json.dumps(result), flush=True)


def _prepare_streams() -> None:
    """Pipes and files get UTF-8 whatever the locale, and no character is an error."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
