"""Finding the chat that --continue or --resume means, and the model that it goes on with."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

from localspec.chat.library import chats_folder, find_chat, listed_chats, saved_names
from localspec.drafters.request import METHODS
from localspec.errors import LocalspecError
from localspec.messages.saved_chat import Setup, read_chat
from localspec.models.resolve import open_if_here
from localspec.reporting import Reporter
from localspec.ui.reports.chats import one_line

_OFFERED = 10


def chat_to_reopen(name: str | None, reporter: Reporter) -> Path:
    """Without a name, take the latest chat. With an empty name, ask the user."""
    if name:
        return find_chat(name)
    if not (names := saved_names()):
        raise LocalspecError(
            "There is no saved chat to go on with.", "Begin one without that flag."
        )
    if name is None:
        try:
            read_chat(path := chats_folder() / f"{names[0]}.json", with_pixels=False)
        except LocalspecError as error:
            cause = f"The latest chat, {names[0]}, cannot be opened. {error}"
            raise LocalspecError(cause, "--resume opens another.") from error
        return path
    if not reporter.can_ask:
        raise LocalspecError("--resume needs a chat's name here.", "`localspec chats` lists them.")
    if not (chats := list(islice(listed_chats(reporter.notice), _OFFERED))):
        raise LocalspecError("No saved chat can be opened.", "Begin one without that flag.")
    return chats[reporter.choose("Which chat?", [*map(one_line, chats)])].path


def pair_of(setup: Setup, reporter: Reporter) -> tuple[str | None, list[str] | None]:
    """A chat's file may come from anyone, so what it names is never downloaded."""
    if not setup.model:
        return None, None
    if not _is_here(setup.model):
        cause = f"That chat was with {setup.model}, which is not on this machine."
        raise LocalspecError(cause, "Name a MODEL to go on with.")
    if gone := [each for each in setup.drafts if each not in METHODS and not _is_here(each)]:
        reporter.notice(f"That chat's draft {gone[0]} is not on this machine, so it is left out.")
    return setup.model, None if gone else list(setup.drafts)


def _is_here(model: str) -> bool:
    with suppress(LocalspecError, OSError):
        return open_if_here(model, as_draft=True) is not None
    return False
