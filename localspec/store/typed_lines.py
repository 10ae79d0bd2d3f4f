"""What was typed in the chat, for the Up key. Only a failure to forget is an error.

Each entry is a comment line, and then its own lines with a "+" before each.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import groupby

from localspec.store.files import open_private, replacing
from localspec.store.home import home

_FILE = "history"


def recall() -> list[str]:
    """The oldest comes first."""
    try:
        data = path.read_bytes() if (path := home() / _FILE).is_file() else b""
    except OSError:
        return []
    lines = data.decode(errors="replace").split("\n")
    runs = groupby(lines, key=lambda line: line.startswith("+"))
    return ["\n".join(line[1:] for line in run) for is_entry, run in runs if is_entry]


def remember(entry: str) -> None:
    with suppress(OSError):
        home().mkdir(parents=True, exist_ok=True)
        with open_private(home() / _FILE, "a") as file:
            file.write(_written([entry]))


def forget(is_unwanted: Callable[[str], bool]) -> None:
    entries = recall()
    if len(kept := [entry for entry in entries if not is_unwanted(entry)]) < len(entries):
        with replacing(home() / _FILE, private=True) as scratch:
            scratch.write_bytes(_written(kept))


def _written(entries: Iterable[str]) -> bytes:
    text = "".join("\n#\n+" + entry.replace("\n", "\n+") + "\n" for entry in entries)
    return text.encode(errors="replace")
