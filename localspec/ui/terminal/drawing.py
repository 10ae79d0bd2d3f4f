"""Redrawing part of the screen between steps, at next to no cost."""

import math
from collections.abc import Iterator, Sequence

from rich.console import Console, ConsoleOptions
from rich.live import Live
from rich.segment import Segment
from rich.text import Text

_DRAWING_SHARE = 0.015  # of the time, at most
_MIN_FRAME_SECONDS, _MAX_FRAME_SECONDS = 1 / 30, 0.5


class Rows:
    """These rows already fit the screen, so they skip rich's layout, which costs far more."""

    def __init__(self, rows: Sequence[Text], end: str = "") -> None:
        self._rows, self._end = rows, end

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        for index, row in enumerate(self._rows):
            if index:
                yield Segment.line()
            style = console.get_style(row.style)
            yield from Segment.apply_style(row.render(console), style)
        yield Segment(self._end)


class FrameLimiter:
    """Work earns a pause in proportion to its cost, so drawing takes a fixed share of the time."""

    def __init__(self) -> None:
        self._last_frame = -math.inf
        self._debt = 0.0

    def take_frame(self, now: float) -> bool:
        pause = min(max(self._debt / _DRAWING_SHARE, _MIN_FRAME_SECONDS), _MAX_FRAME_SECONDS)
        if now - self._last_frame < pause:
            return False
        self._last_frame, self._debt = now, 0.0
        return True

    def charge(self, seconds: float) -> None:
        self._debt += seconds


def live_area(console: Console) -> Live:
    """The area is drawn only on demand: a thread that draws would disturb the timing of steps."""
    return Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
