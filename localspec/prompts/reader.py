"""The files, folders and standard input that --prompts and --data name."""

import io
import os
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from localspec.errors import LocalspecError, reading
from localspec.messages.case import Case, Content
from localspec.prompts import chatgpt
from localspec.prompts.columns import ChosenColumns, NoColumnError
from localspec.prompts.formats import JSON_SUFFIXES, TABLE_SUFFIXES, read_found, read_named
from localspec.prompts.inventory import FileCount, Inventory
from localspec.reporting import Reporter, listed
from localspec.store.credentials import holds_a_secret
from localspec.store.folders import EXCLUDED, LARGEST_DOCUMENT, SECRET, documents
from localspec.store.home import shown, user_path
from localspec.store.ignore import Exclusions
from localspec.store.text import MAX_TEXT_BYTES, decode_text

STANDARD_INPUT = Path("standard input")
_ZIP = b"PK\3\4"
_Read = Iterator[tuple[Path, Content]]


@dataclass(frozen=True)
class Inputs:
    """These are the flags that say what to read."""

    names: Sequence[str]
    columns: Sequence[str] = ()
    excluded: Sequence[str] = ()
    has_header: bool | None = None

    @property
    def paths(self) -> list[Path]:
        return [STANDARD_INPUT if name == "-" else user_path(name) for name in self.names]

    @property
    def label(self) -> str:
        return ", ".join(map(shown, dict.fromkeys(self.paths)))


class Reader:
    def __init__(self, inputs: Inputs, reporter: Reporter, *, for_training: bool = False) -> None:
        """Only training has a use for documents: text that is not a list of prompts."""
        self.inventory = Inventory()
        self._inputs, self._reporter, self._for_training = inputs, reporter, for_training
        self._columns = ChosenColumns(inputs.columns, inputs.has_header)
        self._exclusions = Exclusions(inputs.excluded)
        self._categories: dict[str, str] = {}  # The first spelling of each stands for the others.
        self._seen: set[str] = set()

    def __iter__(self) -> Iterator[tuple[FileCount, Content]]:
        for given in self._inputs.paths:
            is_folder = given is not STANDARD_INPUT and os.path.isdir(given)  # noqa: PTH112
            for path, content in self._folder(given) if is_folder else self._named(given):
                content.cases = list(map(self._with_known_category, content.cases))
                count = FileCount(path, content.format, len(content.cases), 0, content.skipped)
                self.inventory.files.append(count)
                self.inventory.left_out.pop(path, None)  # It may have been named too.
                yield count, content
        if unused := list(self._columns.unused.values()):
            seen = self._columns.seen
            raise LocalspecError(
                f"No file has the column {listed(unused)}.",
                f"Choose from {listed(seen)}." if seen else "--column is for tables and JSON.",
            )
        for pattern in self._exclusions.unused:
            self._reporter.notice(f"--exclude {pattern} matches nothing.")

    def _named(self, path: Path) -> _Read:
        if path is not STANDARD_INPUT and self._exclusions.excludes(
            path, path.parent, is_folder=False
        ):
            self._leave_out(path, EXCLUDED)
            return
        for name, text in _texts(path) if self._is_new(path) else ():
            content = read_named(text, name, self._columns, for_training=self._for_training)
            if content.document is not None and not self._for_training:
                raise LocalspecError(
                    f"{name} is {content.format}, and not a file of prompts.",
                    "Give text, CSV, TSV or JSON, with that extension.",
                )
            if not (content.cases or content.document or content.skipped):
                raise LocalspecError(
                    f"{name} holds no prompts.", "Give one on each line, as text, CSV or JSON."
                )
            yield name, content

    def _folder(self, top: Path) -> _Read:
        with self._reporter.task(f"Reading {shown(top)}") as advance:
            paths = list(documents(top, self._leave_out, self._exclusions))
            exports = list(filter(chatgpt.is_export, {path.parent for path in paths}))
            for done, path in enumerate(paths):
                advance(done / len(paths))
                is_beside = any(path.is_relative_to(each) for each in exports)
                if is_beside and not chatgpt.CONVERSATIONS.fullmatch(path.name):
                    self._leave_out(path, "beside the conversations of ChatGPT's export")
                elif os.path.realpath(path) not in self._seen:
                    yield from self._found(path)

    def _found(self, path: Path) -> _Read:
        is_data = path.suffix.lower() in (*JSON_SUFFIXES, *TABLE_SUFFIXES)
        try:
            with reading(path):
                is_too_large = path.stat().st_size > (_limit(path) if is_data else LARGEST_DOCUMENT)
            if is_too_large and path.suffix.lower() != ".zip":
                return self._leave_out(path, "too large")
            texts = list(_texts(path))
        except LocalspecError as error:
            is_worth_fixing = is_data or path.suffix.lower() in (".txt", ".xlsx", ".ods")
            reason = f"because {_without(path, error)}" if is_worth_fixing else "not text"
            return self._leave_out(path, reason)
        if any(holds_a_secret(text, name) for name, text in texts):
            return self._leave_out(path, SECRET)
        for name, text in texts:
            try:
                content = read_found(text, name, self._columns, for_training=self._for_training)
            except NoColumnError:
                return self._leave_out(path, "without a clear column (--column picks one)")
            except LocalspecError as error:
                if path.suffix.lower() != ".json":  # A project has JSON of many kinds.
                    raise
                return self._leave_out(path, f"because {_without(path, error)}")
            if content.document is not None and not self._for_training:
                return self._leave_out(path, "not a file of prompts")
            if content.document and len(content.document) > LARGEST_DOCUMENT:
                return self._leave_out(path, "too large")
            self._is_new(path)
            yield name, content
        return None

    def _is_new(self, path: Path) -> bool:
        is_new = (real := os.path.realpath(path)) not in self._seen
        self._seen.add(real)
        return is_new

    def _leave_out(self, path: Path, reason: str) -> None:
        if path.is_symlink() or os.path.realpath(path) not in self._seen:
            self.inventory.left_out[path] = reason

    def _with_known_category(self, case: Case) -> Case:
        key = unicodedata.normalize("NFKC", case.category).casefold()
        category = self._categories.setdefault(key, case.category)
        return case if category == case.category else replace(case, category=category)


def _texts(path: Path) -> Iterator[tuple[Path, str]]:
    """Yield the text of a file, or of each part of an export."""
    with reading(path), _opened(path) as file:
        if (start := file.read(len(_ZIP))) != _ZIP:
            yield path, decode_text(start + file.read(_limit(path)), str(path), _limit(path))
        elif file.seekable():
            yield from chatgpt.archived_conversations(file, path)
        else:
            piped = io.BytesIO(start + file.read(chatgpt.MAX_EXPORT_BYTES))
            yield from chatgpt.archived_conversations(piped, path)


def _opened(path: Path) -> IO[bytes]:
    if path is not STANDARD_INPUT:
        return path.open("rb")
    if sys.stdin is None or sys.stdin.isatty():
        raise LocalspecError(
            "Nothing is piped to standard input.", "Pipe prompts in, or name a file."
        )
    return open(sys.stdin.fileno(), "rb", closefd=False)


def _limit(path: Path) -> int:
    is_export = chatgpt.CONVERSATIONS.fullmatch(path.name)
    return chatgpt.MAX_EXPORT_BYTES if is_export else MAX_TEXT_BYTES


def _without(path: Path, error: LocalspecError) -> str:
    """Say what is wrong and how to mend it, in words that other files may share."""
    return str(error).replace(f"{path},", "of its").replace(str(path), "it").rstrip(".")
