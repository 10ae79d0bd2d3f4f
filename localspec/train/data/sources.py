"""Prompts from a user's files: those that they hold, or questions about their text."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from localspec.bench.prompt_file import JSON_SUFFIXES, read_prompts
from localspec.bench.workload import Case
from localspec.chat.conversation import Message
from localspec.chat.storage.saved import load_chat
from localspec.errors import LocalspecError
from localspec.reporting import Reporter
from localspec.store.folders import LARGEST_DOCUMENT, document_text, documents
from localspec.store.text import MAX_TEXT_BYTES, read_text

_MOST_EARLIER_MESSAGES = 16
_PASSAGE_CHARACTERS, _FEWEST_CHARACTERS = 1200, 16
_MAY_HOLD_PROMPTS = ("Text only", "JSON", "Markdown")
# A key of a prompt or a chat, after at most a few that hold a number or a short text.
_LIKE_PROMPTS = re.compile(
    r"""[\s\[]*\{\s*("[^"]*"\s*:\s*("([^"\\]|\\.){0,2000}"|[\w.-]+)\s*,\s*){0,16}"""
    r"""("prompt"\s*:\s*"|"(turns|messages)"\s*:\s*\[|"role"\s*:\s*"(system|user)")""",
    re.IGNORECASE,
)
_REQUESTS = (
    "Continue this part of {name}.",
    "Write what comes next in {name}.",
    "Explain this part of {name}.",
    "Improve this part of {name}.",
)


class Source(NamedTuple):
    case: Case
    family: str
    """The turns of one conversation share this, and so do the passages of one file."""
    quotes_text: bool = False
    """If so, the head learns from the prefill of the prompt too."""


def file_sources(path: Path) -> Iterator[Source]:
    from pygments.lexers import find_lexer_class_for_filename  # slow to import

    lexer = find_lexer_class_for_filename(path.stem + path.suffix.lower())
    is_code = lexer and lexer.name not in _MAY_HOLD_PROMPTS
    return _passages(read_text(path), path) if is_code else _prompts(path)


def _prompts(path: Path) -> Iterator[Source]:
    """Read a saved chat, or any of `bench`'s formats. Each question in it is a prompt."""
    try:
        cases = read_prompts(path).cases
    except LocalspecError as error:
        try:  # A chat may be a bare list of messages.
            cases = (_as_case(load_chat(path).messages()),)
        except (LocalspecError, ValueError):
            raise error from None
    for number, case in enumerate(cases):
        family, history = f"{path} {number}", case.history
        for place, message in enumerate(history):
            if message.role == "user" and message.content.strip():
                earlier = Case(case.category, (message.content,), _recent(history[:place]))
                yield Source(earlier, family)
        yield Source(replace(case, history=_recent(history)), family)


def folder_sources(top: Path, reporter: Reporter) -> Iterator[Source]:
    """JSON that begins like prompts or a chat is read as such. Any other text is a document."""
    files, unread = list(documents(top)), 0
    with reporter.task(f"Reading {top}") as advance:
        for done, path in enumerate(files):
            advance(done / len(files))
            is_json = path.suffix.lower() in JSON_SUFFIXES
            if (
                text := document_text(path, MAX_TEXT_BYTES if is_json else LARGEST_DOCUMENT)
            ) is None:
                unread += 1
            elif is_json and _LIKE_PROMPTS.match(text):
                try:
                    yield from _prompts(path)
                except LocalspecError as error:
                    if path.suffix.lower() != ".json":
                        raise
                    reporter.notice(f"{error.cause} It is read as text.")
                    yield from _passages(text, path)
            else:
                yield from _passages(text, path)
    if unread:
        reporter.notice(f"Left out {unread:,} of {len(files):,} files: too large, or not text.")


def _as_case(messages: list[Message]) -> Case:
    last = max(place for place, message in enumerate(messages) if message.role == "user")
    history = tuple(Message(message.role, message.content) for message in messages[:last])
    return Case("prompts", (messages[last].content,), history)


def _recent(history: tuple[Message, ...]) -> tuple[Message, ...]:
    """Cut the history, or the prompts of a long chat would grow with the square of its length."""
    if len(history) <= _MOST_EARLIER_MESSAGES:
        return history
    system = history[:1] if history[0].role == "system" else ()
    return without_oldest(system + history[-_MOST_EARLIER_MESSAGES:]) or ()


def without_oldest(history: tuple[Message, ...]) -> tuple[Message, ...] | None:
    """Drop the oldest exchange but keep the system message. Return None if nothing else is left."""
    system = history[:1] if history and history[0].role == "system" else ()
    if len(history) == len(system):
        return None
    later = range(len(system) + 1, len(history))
    start = next((place for place in later if history[place].role == "user"), len(history))
    return system + history[start:]


def _passages(text: str, path: Path) -> Iterator[Source]:
    for passage in _cut(text):
        if len(passage.strip()) >= _FEWEST_CHARACTERS:
            request = _REQUESTS[zlib.crc32(passage.encode()) % len(_REQUESTS)]
            question = f"{request.format(name=path.name)}\n\n{passage}"
            yield Source(Case("passages", (question,)), str(path), quotes_text=True)


def _cut(text: str) -> Iterator[str]:
    """Cut at a blank line in the second half of a passage if there is one, or else where it can."""
    start = 0
    while start < len(text):
        end = start + _PASSAGE_CHARACTERS
        if end < len(text):
            half = start + _PASSAGE_CHARACTERS // 2
            places = (text.rfind(gap, half, end) for gap in ("\n\n", "\n", " "))
            end = next((place for place in places if place >= 0), end)
        yield text[start:end].strip("\n")
        start = end
