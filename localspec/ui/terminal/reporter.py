"""Notices, progress bars and questions, on standard error."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich import progress
from rich.console import RenderableType
from rich.prompt import Confirm, Prompt
from rich.table import Column

from localspec.errors import LocalspecError
from localspec.reporting import Advance, Reporter, format_size
from localspec.ui.terminal.console import make_console, plain, print_command, printable

_FRAME_SECONDS, _LINE_SECONDS = 0.1, 20.0


class _BarWithDetail(progress.Progress):
    detail = plain("")

    def get_renderables(self) -> Iterator[RenderableType]:
        yield from super().get_renderables()
        if self.detail:
            yield self.detail


class TerminalReporter(Reporter):
    def __init__(self, *, assume_yes: bool = False) -> None:
        super().__init__(assume_yes=assume_yes)
        self.console = make_console(stderr=True)
        self._detail = plain("", "dim")

    @property
    def can_ask(self) -> bool:
        return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()

    def notice(self, message: str, *, command: str | None = None) -> None:
        self.console.print(plain(message, "dim"), soft_wrap=not self.console.is_terminal)
        if command:
            print_command(self.console, command)

    @contextmanager
    def task(self, label: str, *, total_bytes: int | None = None) -> Iterator[Advance]:
        self.detail("")
        if not self.console.is_interactive:
            self.notice(f"{label} ({format_size(total_bytes)})" if total_bytes else label)
            yield self._line_by_line(label, total_bytes or 1)
            return
        amounts = (
            (progress.DownloadColumn(), progress.TransferSpeedColumn())
            if total_bytes
            else (progress.TaskProgressColumn(),)
        )
        shortened = Column(no_wrap=True, overflow="ellipsis", max_width=self.console.width // 2)
        with _BarWithDetail(
            progress.TextColumn("{task.description}", markup=False, table_column=shortened),
            progress.BarColumn(bar_width=24),
            *amounts,
            progress.TimeRemainingColumn(compact=True),
            console=self.console,
            auto_refresh=False,  # A thread that draws would disturb the timing of steps.
            transient=True,
            redirect_stdout=False,
        ) as bar:
            bar.detail = self._detail
            task = bar.add_task(printable(label), total=total_bytes or 1)
            drawn = 0.0

            def advance(done: float) -> None:
                nonlocal drawn
                due = bar.get_time() - drawn > _FRAME_SECONDS
                bar.update(task, completed=done, refresh=due)
                drawn = bar.get_time() if due else drawn

            yield advance

    def detail(self, text: str) -> None:
        self._detail.plain = printable(text)

    def _line_by_line(self, label: str, total: float) -> Advance:
        started = told = time.monotonic()

        def advance(done: float) -> None:
            nonlocal told
            if (now := time.monotonic()) - told > _LINE_SECONDS and done > 0:
                told, left = now, timedelta(seconds=round((now - started) * (total / done - 1)))
                detail = f"; {self._detail.plain}" if self._detail else ""
                self.notice(f"{label}: {done / total:.0%}, about {left} left{detail}")

        return advance

    def confirm(self, action: str) -> None:
        if self.assume_yes or not self.can_ask:
            return super().confirm(action)
        question = plain(f"{action[0].upper()}{action[1:]}?")
        try:
            if Confirm.ask(question, console=self.console, default=True):
                return None
        except EOFError:
            self.console.line()
        raise LocalspecError(f"Did not {action}.", "Run the command again if you change your mind.")

    def choose(self, question: str, options: Sequence[str]) -> int:
        self.console.print(plain(question))
        for number, option in enumerate(options, 1):
            self.console.print(plain(f"  {number}. {option}"))
        numbers = [str(number) for number in range(1, len(options) + 1)]
        try:
            return int(Prompt.ask("Number", console=self.console, choices=numbers, default="1")) - 1
        except EOFError:
            self.console.line()
        raise LocalspecError("Nothing was chosen.", "Run the command again, or name a MODEL.")
