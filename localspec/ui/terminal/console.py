"""The consoles, and making other people's text safe to show on them."""

import errno
import logging
import os
import re
import stat
import sys
from typing import IO, Any

from rich import box
from rich.console import Console
from rich.style import StyleType
from rich.table import Column, Table
from rich.text import Text

from localspec.errors import explained

# Everything that a terminal would obey rather than show, tabs and newlines aside.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_PIPE_WIDTH = 110


def printable(text: str) -> str:
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def plain(text: str, style: StyleType = "") -> Text:
    return Text(printable(text), style)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Work goes on without a reader of its progress, but not without one of its result."""
        if not self.stderr:
            self._buffer.clear()
            raise BrokenPipeError
        silence(self.file)

    def _write_buffer(self) -> None:
        try:
            super()._write_buffer()
        except OSError as error:
            if is_closed_pipe(error, self.file):  # rich knows only POSIX's form of it.
                raise BrokenPipeError from error
            if not self.stderr:
                raise
            self._buffer.clear()  # A log on a full disk must not end the work that it tells of.


def make_console(*, stderr: bool = False) -> Console:
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def make_report_console() -> Console:
    """Return a console for tables on standard output. A pipe has no width, so it folds nothing."""
    console = make_console()
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _PIPE_WIDTH
    return console


def print_command(console: Console, command: str) -> None:
    console.print(plain(f"  {command}", "bold"), soft_wrap=True)


class PrintableFormatter(logging.Formatter):
    """llama.cpp's log quotes a model's metadata."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def show_error(console: Console, error: Exception) -> None:
    message = Text.assemble(("error: ", "bold red"), plain(str(explained(error))))
    console.print(message, soft_wrap=True)


def is_closed_pipe(error: Exception, stream: IO[str]) -> bool:
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None and stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode)
    return isinstance(error, BrokenPipeError)


def silence(stream: IO[str]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def speedup_color(speedup: float) -> str:
    return "green" if speedup >= 1.05 else "default" if speedup >= 0.95 else "yellow"


def simple_table(*columns: Column | str, **options: Any) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, **options)
