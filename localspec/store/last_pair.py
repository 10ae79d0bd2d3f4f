"""The pair that a bare `localspec chat` reopens."""

from contextlib import suppress

from localspec.store.files import Format
from localspec.store.home import home

_FORMAT = Format("localspec-last-pair", 1)
_FILE = "last-pair.json"


def recall() -> tuple[str, list[str]] | None:
    match _FORMAT.read(home() / _FILE):
        case {"model": str(model), "drafts": list(drafts)}:
            return model, [str(draft) for draft in drafts]
    return None


def remember(model: str, drafts: list[str]) -> None:
    with suppress(OSError):  # A read-only home is no reason to refuse a chat.
        _FORMAT.write(home() / _FILE, {"model": model, "drafts": drafts})
