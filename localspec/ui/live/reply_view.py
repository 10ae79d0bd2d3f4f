"""A reply on its way to the user: the text on standard output, the meter under it."""

import math
import os
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from rich.live import Live
from rich.text import Text

from localspec.engine.events import Events, Finished, Piece, PrefillProgress, Step
from localspec.llm.jobs import LoadedModel
from localspec.ui.live.meter import Meter
from localspec.ui.live.summary import statistics_table, summary_line
from localspec.ui.markdown.stream import MarkdownStream
from localspec.ui.terminal.console import make_console, printable
from localspec.ui.terminal.drawing import FrameLimiter, Rows, live_area


class ReplyView:
    """Where the two streams lead decides between Markdown and raw text, and meter or none."""

    def __init__(
        self,
        *,
        meter: bool,
        tinted: bool,
        text: bool = True,
        raw: bool = False,
        reasoning: bool = True,
        statistics: bool = False,
    ) -> None:
        """A `raw` answer goes to a terminal as it would to a pipe."""
        self.tinted, self.shows_statistics, self._shows_reasoning = tinted, statistics, reasoning
        self._status = make_console(stderr=True)
        self._formats = text and not raw and sys.stdout.isatty()
        self._pipes = text and not self._formats
        # What is piped may come back to this terminal, as through `tee`, and tear the meter.
        may_return = self._pipes and not stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
        self._shows_meter = meter and self._status.is_interactive and not may_return
        # Text and meter share one console when both are shown, since one redraws around the other.
        self._screen = make_console() if self._formats else self._status
        self._line_is_open = False

    def toggle_tint(self) -> None:
        self.tinted = not self.tinted

    def show(self, model: LoadedModel, events: Events) -> Finished:
        frames = FrameLimiter()
        meter = Meter(model, color=not self._screen.no_color)
        markdown = MarkdownStream(self._screen)
        with closing(events), self._live_area(markdown) as live:
            for event in events:
                started = time.perf_counter()
                markdown.tint = meter.palette.tint if self.tinted else None
                if isinstance(event, Step | Finished):
                    self._write(event.pieces, markdown)
                if isinstance(event, Finished):
                    finished = event
                if not isinstance(event, PrefillProgress | Step):
                    continue
                meter.update(event)
                if isinstance(event, PrefillProgress) or frames.take_frame(started):
                    self._draw(live, markdown, meter)
                frames.charge(time.perf_counter() - started)
        width = self._status.width if self._status.is_terminal else math.inf
        self._status.print(summary_line(finished, width, model.context), soft_wrap=True)
        if self.shows_statistics:
            self._status.print(statistics_table([finished.statistics], with_total=False))
        return finished

    @contextmanager
    def _live_area(self, markdown: MarkdownStream) -> Iterator[Live]:
        """However the reply ends, its text is left on the screen and the meter is not."""
        live = live_area(self._screen)
        if self._screen.is_interactive and (self._formats or self._shows_meter):
            live.start()
        try:
            yield live
        finally:
            markdown.close()
            live.update(Rows([]))
            self._print(markdown.take_finished())
            live.stop()
            if self._line_is_open:
                self._line_is_open = False
                print(flush=True)

    def _write(self, pieces: Sequence[Piece], markdown: MarkdownStream) -> None:
        for piece in pieces:
            if self._formats and (self._shows_reasoning or not piece.reasoning):
                markdown.add(piece)
            elif self._pipes and not piece.reasoning:
                text = printable(piece.text) if sys.stdout.isatty() else piece.text
                print(text, end="", flush=True)
                self._line_is_open = not piece.text.endswith("\n")

    def _draw(self, live: Live, markdown: MarkdownStream, meter: Meter) -> None:
        finished = markdown.take_finished()
        if live.is_started:
            width, height = self._screen.size
            below = [Text(), *meter.lines(width, tinted=self.tinted)] if self._shows_meter else []
            # Rows that scrolled off the top could not be erased, so the live part must fit.
            rows = [*markdown.unfinished(max(1, height - len(below) - 1)), *below]
            live.update(Rows(rows[-height:]), refresh=not finished)
        self._print(finished)

    def _print(self, rows: list[Text]) -> None:
        if rows:
            self._screen.print(Rows(rows, end="\n"))
