"""The consoles, and making other people's text safe to show on them."""

import logging
import os
import re

from rich.console import Console
from rich.style import StyleType
from rich.text import Text

from localspec.errors import LocalspecError

# Everything that a terminal would obey rather than show, tabs and newlines aside.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_PIPE_WIDTH = 110


def printable(text: str) -> str:
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def plain(text: str, style: StyleType = "") -> Text:
    """Text that is shown as it is: no markup, no escape sequences."""
    return Text(printable(text), style)


def make_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def make_report_console() -> Console:
    """For tables on standard output. A pipe has no width, so nothing need be folded for it."""
    console = make_console()
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _PIPE_WIDTH
    return console


def print_command(console: Console, command: str) -> None:
    """On one line however long, so that it can be copied."""
    console.print(plain(f"  {command}", "bold"), soft_wrap=True)


class PrintableFormatter(logging.Formatter):
    """llama.cpp's log quotes a model's metadata."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def show_error(console: Console, error: LocalspecError | OSError) -> None:
    if isinstance(error, OSError):
        place = f": {error.filename}" if error.filename else ""
        error = LocalspecError(
            f"{error.strerror or error}{place}.",
            "Check the path, its permissions and the free disk space, and try again.",
        )
    message = Text.assemble(("error: ", "bold red"), plain(str(error)))
    console.print(message, soft_wrap=True)
