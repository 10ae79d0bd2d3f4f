"""What the server tells whoever watches it. No text of a prompt or a reply is ever part of it."""

from collections.abc import Sequence
from typing import NamedTuple

from localspec.engine.events import Finished, PrefillProgress, Step


class ServerLoad(NamedTuple):
    slots: int
    busy: int
    waiting: int
    prompt_cache_bytes: int


class RequestRecord(NamedTuple):
    route: str
    status: int
    seconds: float
    finished: Finished | None = None
    cause: str = ""
    """A failure has its code here, or the option that was at fault."""


class Observer:
    """This one shows nothing. Any thread may call its methods, apart from `stepped`."""

    def stepped(self, events: Sequence[PrefillProgress | Step], load: ServerLoad) -> None:
        """The worker calls this after each step, and now and then while it idles."""

    def served(self, request: RequestRecord) -> None:
        """A request has been answered or refused."""

    def ignored(self, option: str) -> None:
        """A request had an option that localspec has never heard of."""
