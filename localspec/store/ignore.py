"""Git's ignore files, and --exclude in the same syntax. Neither needs Git or a repository."""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from wcmatch import glob

from localspec.errors import LocalspecError, reading
from localspec.store.home import user_path

_CASE = glob.IGNORECASE if sys.platform in ("darwin", "win32") else glob.CASE  # as Git has it
_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX | _CASE
_TRAILING_SPACES = re.compile(r"(?<![\\ ]) +$")


class _Rule(NamedTuple):
    matcher: glob.WcMatcher[str]
    ignores: bool
    for_folders: bool


class Patterns:
    """A line speaks of a path itself, and never of what is in it. Skipping a folder does that."""

    def __init__(self, lines: Iterable[str], base: Path, outer: "Patterns | None" = None) -> None:
        """The lines apply under `base`. The `outer` patterns judge a path that no line matches."""
        self._base, self._outer, self._rules = base, outer, list[_Rule]()
        for line in (_TRAILING_SPACES.sub("", line) for line in lines if line[:1] != "#"):
            if name := line.removeprefix("!").removesuffix("/"):
                anchored = name.removeprefix("/") if "/" in name else f"**/{name}"
                matcher = glob.compile(anchored, flags=_FLAGS)
                self._rules.append(_Rule(matcher, line[0] != "!", line[-1] == "/"))

    def ignores(self, path: Path, *, is_folder: bool) -> bool:
        name = path.relative_to(self._base).as_posix()
        for matcher, ignores, for_folders in reversed(self._rules):
            if (is_folder or not for_folders) and matcher.match(name):
                return ignores
        return self._outer is not None and self._outer.ignores(path, is_folder=is_folder)

    def inside(self, folder: Path) -> "Patterns":
        lines = _lines(folder / ".gitignore")
        return Patterns(lines, folder, self) if lines else self


def patterns_above(top: Path) -> Patterns:
    """The user named this folder, so it is entered even if Git's ignore files cover it."""
    root = next((each for each in (top, *top.parents) if os.path.lexists(each / ".git")), None)
    folders = [each for each in top.parents if not root or each.is_relative_to(root)]
    nearest_first = [(folder / ".gitignore", folder) for folder in folders]
    if root:
        own = user_path(os.environ.get("XDG_CONFIG_HOME") or "~/.config") / "git" / "ignore"
        nearest_first += [(root / ".git" / "info" / "exclude", root), (own, root)]
    patterns = Patterns([], top)
    for path, base in reversed(nearest_first):
        # A home folder that is kept in Git ignores everything, and says nothing of a project.
        lines = (line for line in _lines(path) if base != user_path("~") or line.strip() != "*")
        patterns = Patterns(lines, base, patterns)
    return patterns


class Exclusions:
    """Each is a pattern within a folder that was named, or a path as the shell completes it."""

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self.unused = dict.fromkeys(patterns)
        self._paths = {each: os.path.realpath(user_path(each)) for each in patterns}
        self._patterns: dict[Path, dict[str, Patterns]] = {}
        if unusable := [each for each in patterns if not each.strip() or each[0] == "!"]:
            raise LocalspecError(
                f"--exclude {unusable[0]!r} leaves nothing out.", "Give a name, such as '*.log'."
            )

    def excludes(self, path: Path, top: Path, *, is_folder: bool) -> bool:
        if top not in self._patterns:
            self._patterns[top] = {each: Patterns([_as_line(each)], top) for each in self._paths}
        matching = [
            text
            for text, pattern in self._patterns[top].items()
            if pattern.ignores(path, is_folder=is_folder)
            or self._paths[text] == os.path.realpath(path)
        ]
        for text in matching:
            self.unused.pop(text, None)
        return bool(matching)


def _as_line(pattern: str) -> str:
    line = pattern.replace(os.sep, "/")
    if line.startswith("#"):
        return f"\\{line}"
    return line[1:] if line.startswith("./") else line


def _lines(path: Path) -> list[str]:
    """One stray byte in a comment must not switch a whole file's rules off."""
    if not os.path.isfile(path):  # noqa: PTH113
        return []
    with reading(path):
        data = path.read_bytes()
    return data.decode(json.detect_encoding(data), "replace").splitlines()
