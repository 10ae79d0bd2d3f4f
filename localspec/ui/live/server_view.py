"""What the terminal shows of a server: a line for each request, and the meter under them."""

import re
import time
from collections import deque
from collections.abc import Sequence
from typing import Self

from rich.text import Text

from localspec.engine.events import PrefillProgress, Step
from localspec.llm.pair import Pair
from localspec.server.observer import Observer, RequestRecord, ServerLoad
from localspec.ui.live.meter import Meter, Palette
from localspec.ui.live.summary import request_line
from localspec.ui.terminal.console import make_console, plain
from localspec.ui.terminal.drawing import FrameLimiter, Rows, live_area

_MAX_NAMED_OPTIONS = 32


class ServerView(Observer):
    """Use as a context manager. The meter adds up all slots, since the server was last idle."""

    def __init__(self, pair: Pair, *, meter: bool) -> None:
        self._pair, self._console = pair, make_console(stderr=True)
        self._live, self._frames = live_area(self._console), FrameLimiter()
        self._shows_meter = meter and self._console.is_interactive
        self._lines: deque[Text] = deque()  # Other threads add to it. Only the engine's draws.
        self._named: set[str] = set()
        self._drawn: ServerLoad | None = None
        self._is_idle = True
        self._restart()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        self._print_lines()

    def served(self, request: RequestRecord) -> None:
        self._lines.append(request_line(request))

    def ignored(self, option: str) -> None:
        name = option if re.fullmatch(r"[\w.-]{1,40}", option) else "with an odd name"
        if name not in self._named and len(self._named) < _MAX_NAMED_OPTIONS:
            self._named.add(name)
            self._lines.append(plain(f"Ignoring the unknown option {name}.", "yellow"))

    def stepped(self, events: Sequence[PrefillProgress | Step], load: ServerLoad) -> None:
        started = time.perf_counter()
        self._print_lines()
        if not self._shows_meter:
            return
        if events and self._is_idle:
            self._restart()
        self._is_idle = not load.busy and not load.waiting
        if steps := [event for event in events if isinstance(event, Step) and event.seconds]:
            # The meter's clock stands still while prompts are read.
            self._decode_seconds += max(step.seconds for step in steps)
            self._meter.update(_as_one(steps, self._decode_seconds))
        elif events and isinstance(events[0], PrefillProgress):
            self._meter.update(events[0])
        if load != self._drawn or (events and self._frames.take_frame(started)):
            self._draw(load)
        self._frames.charge(time.perf_counter() - started)

    def _restart(self) -> None:
        pair = self._pair
        palette = Palette(pair.drafter_names, color=not self._console.no_color)
        self._meter = Meter(pair.target.name, pair.backend, pair.config.ctx, palette, "^C stop")
        self._decode_seconds = 0.0

    def _draw(self, load: ServerLoad) -> None:
        footer = f"{load.busy} of {load.slots} busy" + f", {load.waiting} waiting" * bool(
            load.waiting
        )
        width, height = self._console.size
        rows = self._meter.lines(width, tinted=False, footer=footer, idle=self._is_idle)
        self._live.start()
        self._live.update(Rows(rows[-height:]), refresh=True)
        self._drawn = load

    def _print_lines(self) -> None:
        while self._lines:
            self._console.print(self._lines.popleft(), soft_wrap=True)


def _as_one(steps: Sequence[Step], elapsed: float) -> Step:
    """Add up the sequences of one batch, as if they were one reply."""
    plain_seconds = steps[-1].plain_seconds
    return Step(
        pieces=(),
        tokens=sum(step.tokens for step in steps),
        drafted=tuple(name for step in steps for name in step.drafted),
        branches=tuple(name for step in steps for name in step.branches),
        accepted=tuple(name for step in steps for name in step.accepted),
        elapsed=elapsed,
        plain_seconds=plain_seconds and plain_seconds / len(steps),
        context_used=max(step.context_used for step in steps),
    )
