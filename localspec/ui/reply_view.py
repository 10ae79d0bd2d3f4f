"""A reply on its way to the user: the text on standard output, the meter under it."""

import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, ConsoleOptions
from rich.live import Live
from rich.segment import Segment
from rich.text import Text

from localspec.engine.events import Event, Finished, Piece, Reading, Step
from localspec.engine.pair import Pair
from localspec.ui.markdown import MarkdownStream
from localspec.ui.meter import Meter
from localspec.ui.palette import Palette
from localspec.ui.summary import summary_line
from localspec.ui.terminal import make_console

_DRAWING_SHARE = 0.015  # of the time, at most
_MIN_FRAME_SECONDS = 1 / 30
_UNLIMITED_WIDTH = 10**6


class _Rows:
    """Rows that already fit the screen, drawn without rich's layout, which costs far more."""

    def __init__(self, rows: Sequence[Text], end: str = "") -> None:
        self._rows, self._end = rows, end

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        for index, row in enumerate(self._rows):
            if index:
                yield Segment.line()
            style = console.get_style(row.style)
            yield from Segment.apply_style(row.render(console), style)
        yield Segment(self._end)


class ReplyView:
    """Chooses, by where the two streams lead, between Markdown and raw text, and meter or none."""

    def __init__(self, pair: Pair, *, meter: bool, tinted: bool, text: bool = True) -> None:
        self.tinted = tinted
        self._pair = pair
        self._output, self._status = make_console(), make_console(stderr=True)
        self._formats = text and sys.stdout.isatty()
        self._pipes = text and not self._formats
        # What is piped may come back to this terminal, as through `tee`, and tear the meter.
        may_return = self._pipes and not _is_file(sys.stdout.fileno())
        self._shows_meter = meter and self._status.is_interactive and not may_return
        self._screen = self._output if self._formats else self._status
        self.drawing_seconds = 0.0

    def toggle_tint(self) -> None:
        self.tinted = not self.tinted

    def show(self, events: Iterable[Event]) -> Finished:
        pair, screen = self._pair, self._screen
        palette = Palette(pair.drafter_names, color=not screen.no_color)
        meter = Meter(pair.target.name, pair.backend, pair.settings.context, palette)
        markdown, next_frame, line_is_open = MarkdownStream(screen), 0.0, False
        live = Live(
            console=screen,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        try:
            if screen.is_interactive and (self._formats or self._shows_meter):
                live.start()
            for event in events:
                started = time.perf_counter()
                markdown.tint = palette.tint if self.tinted else None
                if isinstance(event, Finished):
                    finished = event
                else:
                    meter.update(event)
                for piece in () if isinstance(event, Reading) else event.pieces:
                    line_is_open = self._write(piece, markdown, line_is_open)
                # Each frame earns a pause in proportion to its cost. The text so far is never lost.
                due = started >= next_frame or not isinstance(event, Step)
                if due:
                    self._draw(live, markdown, meter)
                spent = time.perf_counter() - started
                self.drawing_seconds += spent
                next_frame = (started if due else next_frame) + spent / _DRAWING_SHARE
                if due:
                    next_frame = max(next_frame, started + _MIN_FRAME_SECONDS)
        finally:
            markdown.close()
            live.update(_Rows([]))
            self._print(markdown.take_finished())
            live.stop()
            if line_is_open:
                print(flush=True)
        width = self._status.width if self._status.is_terminal else _UNLIMITED_WIDTH
        self._status.print(summary_line(finished, width), soft_wrap=True)
        return finished

    def _write(self, piece: Piece, markdown: MarkdownStream, line_is_open: bool) -> bool:
        """Return whether piped output now ends in the middle of a line."""
        if self._formats:
            markdown.add(piece)
        elif self._pipes and not piece.reasoning:
            print(piece.text, end="", flush=True)
            return not piece.text.endswith("\n")
        return line_is_open

    def _draw(self, live: Live, markdown: MarkdownStream, meter: Meter) -> None:
        finished = markdown.take_finished()
        if live.is_started:
            width, height = self._screen.size
            below = [Text(), *meter.lines(width, tinted=self.tinted)] if self._shows_meter else []
            # Rows that scrolled off the top could not be erased, so the live part must fit.
            rows = [*markdown.unfinished(max(1, height - len(below) - 1)), *below]
            live.update(_Rows(rows[-height:]), refresh=not finished)
        self._print(finished)

    def _print(self, rows: list[Text]) -> None:
        if rows:
            self._screen.print(_Rows(rows, end="\n"))


def _is_file(descriptor: int) -> bool:
    return stat.S_ISREG(os.fstat(descriptor).st_mode)
