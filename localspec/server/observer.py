"""What the server tells whoever watches it. No text of a prompt or a reply is ever part of it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from localspec.engine.events import Finished, PrefillProgress, Step
from localspec.llm.jobs import Load, LoadedModel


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
    """The base class shows nothing. Any thread may call `served` and `notice`."""

    def switching(self, message: str) -> None:
        """The engine's thread is about to load or unload a model."""

    def working_on(self, model: LoadedModel) -> None:
        """The events that follow are this model's."""

    def stepped(self, events: Sequence[PrefillProgress | Step], load: Load) -> None:
        """The engine's thread calls this after each step, and now and then while it idles."""

    def served(self, request: RequestRecord) -> None:
        """A request has been answered or refused."""

    def notice(self, message: str) -> None:
        """A request was not served quite as it asked. The same message may come again and again."""


def shown(name: object) -> str:
    """Return a name that a client chose, if it is no more than a name."""
    is_name = isinstance(name, str) and re.fullmatch(r"[\w.:/@+\[\]-]{1,120}", name, re.ASCII)
    return str(name) if is_name else "(something odd)"
