"""What the terminal shows of a server: a line for each request, and the meter under them."""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager

from rich.text import Text

from localspec.engine.events import PrefillProgress, Statistics, Step
from localspec.llm.jobs import Load, LoadedModel
from localspec.reporting import counted
from localspec.server.failures import DISCONNECTED
from localspec.server.observer import Observer, RequestRecord
from localspec.ui.live.meter import Meter
from localspec.ui.live.summary import summary_line
from localspec.ui.terminal.console import make_console, plain
from localspec.ui.terminal.drawing import FrameLimiter, Rows, live_area

_MAX_NOTICES = 256
_FAILURES_KEPT = 10


class ServerView(Observer, AbstractContextManager["ServerView"]):
    """The meter adds up all slots, since the server was last idle."""

    def __init__(self, *, meter: bool) -> None:
        self._model, self._console = LoadedModel("", "", 0), make_console(stderr=True)
        self._live, self._frames = live_area(self._console), FrameLimiter()
        self._shows_meter = meter and self._console.is_interactive
        self._lines: deque[Text] = deque()  # Any thread adds lines, and the engine's prints.
        self._noticed: set[str] = set()
        self._drawn: str | None = None
        self._is_idle = True
        self._restart()

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        self._print_lines()

    def served(self, request: RequestRecord) -> None:
        self._lines.append(_request_line(request))

    def notice(self, message: str) -> None:
        if message not in self._noticed and len(self._noticed) < _MAX_NOTICES:
            self._noticed.add(message)
            self._lines.append(plain(message, "yellow"))

    def switching(self, message: str) -> None:
        self._lines.append(plain(message, "dim"))

    def working_on(self, model: LoadedModel) -> None:
        if model != self._model:
            self._model = model
            self._restart()

    def stepped(self, events: Sequence[PrefillProgress | Step], load: Load, activity: str) -> None:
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
        counts = f"{load.busy} of {load.slots} busy" if load.slots else "No model is loaded"
        waiting = f", {load.waiting} waiting" if load.waiting else ""
        footer = f"{counts}{waiting} · {activity}" if activity else counts + waiting
        if footer != self._drawn or (events and self._frames.take_frame(started)):
            self._draw(footer, has_model=load.slots > 0)
        self._frames.charge(time.perf_counter() - started)

    def _restart(self) -> None:
        self._meter = Meter(self._model, color=not self._console.no_color, keys="^C stop")
        self._decode_seconds = 0.0

    def _draw(self, footer: str, *, has_model: bool) -> None:
        width, height = self._console.size
        rows = [plain(footer[: width - 1], "dim")]
        if has_model:
            rows = self._meter.lines(width, tinted=False, footer=footer, idle=self._is_idle)
        self._live.start()
        self._live.update(Rows(rows[-height:]), refresh=True)
        self._drawn = footer

    def _print_lines(self) -> None:
        while self._lines:
            self._console.print(self._lines.popleft(), soft_wrap=True)


class QuietView(Observer):
    """The terminal belongs to another program, so nothing is shown until that program ends."""

    def __init__(self) -> None:
        self._failures: deque[Text] = deque(maxlen=_FAILURES_KEPT)
        self._total, self._replies = Statistics(), 0

    def notice(self, message: str) -> None:
        if (line := plain(message, "yellow")) not in list(self._failures):
            self._failures.append(line)

    def served(self, request: RequestRecord) -> None:
        if request.status not in (200, DISCONNECTED):
            self._failures.append(_request_line(request))
        self._total = Statistics.total([self._total, *(it.statistics for it in request.finished)])
        self._replies += len(request.finished)

    def lines(self) -> list[Text]:
        total = self._total
        if not total.steps:
            return [*self._failures]
        figures = (
            counted(self._replies, "reply", "replies"),
            f"{total.tokens:,} tokens",
            f"{total.tokens_per_second:.1f} tok/s",
            f"{total.cached_tokens / total.prompt_tokens:.0%} of the prompts cached",
        )
        return [*self._failures, plain(" · ".join(figures), "dim")]


def _request_line(request: RequestRecord) -> Text:
    color = "green" if request.status == 200 else "red" if request.status >= 500 else "yellow"
    parts = [part for part in (request.model, request.cause) if part]
    for finished in request.finished:
        if (figures := finished.statistics).steps:
            parts.append(f"prompt {figures.prompt_tokens:,} ({figures.cached_tokens:,} cached)")
            parts.append(summary_line(finished).plain)
    head = (time.strftime("%H:%M:%S "), "dim"), (str(request.status), color), f" {request.path}"
    return Text.assemble(*head, *(plain(f" · {part}", "dim") for part in parts))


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
