"""The documents in a user's folder, without what is private or what tools have generated there."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.reporting import Reporter, counted, first_few
from localspec.store.credentials import holds_a_secret, is_named_like_a_secret
from localspec.store.home import shown
from localspec.store.ignore import Exclusions, Patterns, patterns_above
from localspec.store.text import read_text

LARGEST_DOCUMENT = 8 * 2**20
EXCLUDED, SECRET = "excluded by --exclude", "may hold a secret"
_TOOLS_FOLDERS = ("node_modules", "__pycache__", "site-packages", "venv")
# A folder called build or target may be the user's own work, unless a tool has marked it.
_TOOLS_MARKS = ("CACHEDIR.TAG", "CMakeCache.txt", "pyvenv.cfg")
_GENERATED = (".lock", "-lock.json", ".min.js", ".min.css", ".map", ".svg")
_NAMES_SHOWN = 12

OnSkip = Callable[[Path, str], None]
"""This takes a file or a whole folder that is left out, and the reason."""


def documents(top: Path, on_skip: OnSkip, exclusions: Exclusions | None = None) -> Iterator[Path]:
    """Whoever reads one must still ask whether it `holds_a_secret`."""
    real_top = Path(os.path.realpath(top))  # Its repository is found through its real parents.
    rules = {top: patterns_above(real_top)}

    def is_kept(path: Path, ignore: Patterns, *, is_folder: bool) -> bool:
        real = real_top / path.relative_to(top)
        if exclusions and exclusions.excludes(path, top, is_folder=is_folder):
            reason: str | None = EXCLUDED
        elif ignore.ignores(real, is_folder=is_folder):
            reason = "ignored by .gitignore"
        else:
            reason = _why_not_a_document(real, is_folder=is_folder)
        if reason:
            on_skip(path, reason)
        return not reason

    def on_error(error: OSError) -> None:
        on_skip(Path(error.filename), "not readable")

    for place, subfolders, names in os.walk(top, onerror=on_error):
        folder = Path(place)
        ignore = rules.pop(folder).inside(real_top / folder.relative_to(top))
        subfolders[:] = [
            name for name in sorted(subfolders) if is_kept(folder / name, ignore, is_folder=True)
        ]
        rules |= {folder / name: ignore for name in subfolders}
        paths = (folder / name for name in sorted(names))
        yield from (path for path in paths if is_kept(path, ignore, is_folder=False))


def _why_not_a_document(path: Path, *, is_folder: bool) -> str | None:
    """No folder above `path` is a link."""
    if path.name.startswith("."):
        return "hidden"
    # What a link leads to is outside the folder, or is judged under its own name.
    if Path(os.path.realpath(path)) != path or path.is_symlink():
        return "a link"
    if is_named_like_a_secret(path) and (not is_folder or path.name.lower() == "secrets"):
        return SECRET
    if is_folder:
        is_marked = any(os.path.lexists(path / mark) for mark in _TOOLS_MARKS)
        return "made by a tool" if is_marked or path.name in _TOOLS_FOLDERS else None
    if path.name.lower().endswith(_GENERATED):
        return "made by a tool"
    return None if os.path.isfile(path) else "not an ordinary file"  # noqa: PTH113


class FolderTexts:
    """Iterating gives each document with its text, or with None if the document is left out."""

    def __init__(self, top: Path) -> None:
        self._top, self._taken, self._left_out = top, list[Path](), dict[Path, str]()

    def __iter__(self) -> Iterator[tuple[Path, str | None]]:
        for path in documents(self._top, self._left_out.__setitem__):
            try:
                text = read_text(path, LARGEST_DOCUMENT)
                reason = SECRET if holds_a_secret(text, path) else None if text.strip() else "empty"
            except LocalspecError:
                reason = "too large or not text"
            if reason:
                self._left_out[path] = reason
                yield path, None
            else:
                self._taken.append(path)
                yield path, text

    def report(self, reporter: Reporter) -> None:
        names = first_few(
            [it.relative_to(self._top).as_posix() for it in self._taken], _NAMES_SHOWN
        )
        taken = (
            f"Read {counted(len(self._taken), 'file')} from {shown(self._top)}: {names or 'none'}"
        )
        reporter.notice("\n".join([taken, *left_out_lines(self._left_out)]))


def left_out_lines(left_out: Mapping[Path, str], *, in_full: bool = False) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for path, reason in left_out.items():
        by_reason.setdefault(reason, []).append(shown(path))
    for reason, names in by_reason.items():
        yield f"Left out, {reason}: {first_few(names, len(names) if in_full else _NAMES_SHOWN)}"
