"""What the server tells whoever watches it. No text of a prompt or a reply is ever part of it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from localspec.engine.events import Finished, PrefillProgress, Step
from localspec.llm.jobs import Load, LoadedModel
from localspec.reporting import Advance, Reporter


class RequestRecord(NamedTuple):
    route: str
    """This is one of a few names, whatever the path was."""
    path: str
    status: int
    seconds: float
    finished: Sequence[Finished] = ()
    cause: str = ""
    model: str = ""
    """This is empty for the default model."""


class Observer:
    """The base class shows nothing. Any thread may call `switching`, `served` and `notice`."""

    def switching(self, message: str) -> None:
        """This is said of a model's load or unload."""

    def working_on(self, model: LoadedModel) -> None:
        """The events that follow are this model's."""

    def stepped(self, events: Sequence[PrefillProgress | Step], load: Load, activity: str) -> None:
        """The engine's thread calls this after each step, and now and then while it idles.

        The `activity` is a load or an unload that goes on beside the steps, with its progress.
        """

    def served(self, request: RequestRecord) -> None:
        """A request has been answered or refused."""

    def notice(self, message: str) -> None:
        """A request was not served quite as it asked. The same message may come again and again."""


class ObserverReporter(Reporter):
    """A load beside other replies must not draw over them, so it reports to the observer."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer, self.activity = observer, ""

    def notice(self, message: str, *, command: str | None = None) -> None:
        self._observer.switching(f"{message} {command}" if command else message)

    @contextmanager
    def task(self, label: str, *, total_bytes: int | None = None) -> Iterator[Advance]:
        def advance(done: float) -> None:
            self.activity = f"{label}: {done / (total_bytes or 1):.0%}"

        self.notice(label)
        advance(0)
        yield advance


def shown(name: object) -> str:
    """Return a name that a client chose, if it is no more than a name."""
    is_name = isinstance(name, str) and re.fullmatch(r"[\w.:/@+\[\]-]{1,120}", name, re.ASCII)
    return str(name) if is_name else "(something odd)"
