"""Finding the chat that --continue or --resume means, and the model that it goes on with."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

from localspec.chat.storage.library import find_chat, listed_chats
from localspec.chat.storage.saved import Setup
from localspec.drafters.request import METHODS
from localspec.errors import LocalspecError
from localspec.models.resolve import open_if_here
from localspec.reporting import Reporter
from localspec.ui.reports.chats import one_line

_OFFERED = 10


def chat_to_reopen(name: str | None, reporter: Reporter) -> Path:
    """Without a name take the latest, and with an empty one ask."""
    if name:
        return find_chat(name)
    if not (chats := list(islice(listed_chats(), 1 if name is None else _OFFERED))):
        raise LocalspecError(
            "There is no saved chat to go on with.", "Begin one without that flag."
        )
    if name is None:
        return chats[0].path
    if not reporter.can_ask:
        raise LocalspecError("--resume needs a chat's name here.", "`localspec chats` lists them.")
    return chats[reporter.choose("Which chat?", [*map(one_line, chats)])].path


def pair_of(setup: Setup) -> tuple[str | None, list[str] | None]:
    """A chat's file may come from anyone, so what it names is never downloaded."""
    if not setup.model:
        return None, None
    if not _is_here(setup.model):
        cause = f"That chat was with {setup.model}, which is not on this machine."
        raise LocalspecError(cause, "Name a MODEL to go on with.")
    are_here = all(each in METHODS or _is_here(each) for each in setup.drafts)
    return setup.model, list(setup.drafts) if are_here else None


def _is_here(model: str) -> bool:
    with suppress(LocalspecError, OSError):
        return open_if_here(model, as_draft=True) is not None
    return False
