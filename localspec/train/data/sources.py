"""What a head learns from: the prompts in a user's files, and questions about their other text."""

import hashlib
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

from localspec.messages.case import Case, Content
from localspec.messages.conversation import Message

PASSAGE_CHARACTERS = 1200
_FEWEST_CHARACTERS, _HASHED_CHARACTERS = 16, 48
_MOST_EARLIER_MESSAGES = 16
_GAPS = tuple(map(re.compile, ("\n(?=\n)", "\n", " ")))
_REQUESTS = (
    "Continue this part of {name}.",
    "Write what comes next in {name}.",
    "Explain this part of {name}.",
    "Improve this part of {name}.",
)


class Source(NamedTuple):
    case: Case
    file: Path
    family: str
    """The turns of one conversation share this, and so do the passages of one file."""
    quotes_text: bool
    """If so, the head learns from the prefill of the prompt too."""
    digest: bytes

    @classmethod
    def of(cls, case: Case, file: Path, family: str, *, quotes_text: bool = False) -> Self:
        digest = hashlib.sha256(ascii((case.history, case.turns)).encode()).digest()
        return cls(case, file, family, quotes_text, digest)

    @property
    def id(self) -> int:
        """This follows from the text alone, so its features are found again wherever it moves."""
        return int.from_bytes(self.digest[-6:])


def passage_end(text: str, start: int) -> int:
    """Choose among the blank lines, or else the lesser gaps, by a hash of the text after each.

    So an edit moves only the ends beside it, and the other passages keep their features.
    """
    first, last = start + PASSAGE_CHARACTERS // 3, start + PASSAGE_CHARACTERS
    for gap in _GAPS:
        if places := [found.start() for found in gap.finditer(text, first, last)]:
            return min(reversed(places), key=lambda at: _hash(text[at : at + _HASHED_CHARACTERS]))
    return last


def sources_in(content: Content, path: Path, system: str | None) -> Iterator[Source]:
    def with_system(case: Case) -> Case:
        return case if system is None else case.with_system(system)

    for number, case in enumerate(content.cases):
        for each in _each_question(case):
            yield Source.of(with_system(each), path, f"{path} {number}")
    for passage in _passages(content.document or ""):
        request = _REQUESTS[_hash(passage) % len(_REQUESTS)].format(name=path.name)
        case = Case("passages", (f"{request}\n\n{passage}",))
        yield Source.of(with_system(case), path, str(path), quotes_text=True)


def _each_question(case: Case) -> Iterator[Case]:
    for place, message in enumerate(history := case.history):
        if message.role == "user" and message.content:
            yield Case(case.category, (message.content,), _recent(history, place))
    yield replace(case, history=_recent(history, len(history)))


def _recent(history: tuple[Message, ...], end: int) -> tuple[Message, ...]:
    """Cut the history, or the prompts of a long chat would grow with the square of its length."""
    if end <= _MOST_EARLIER_MESSAGES:
        return history[:end]
    system = history[:1] if history[0].role == "system" else ()
    later = range(end - _MOST_EARLIER_MESSAGES + 1, end)
    return system + history[next((at for at in later if history[at].role == "user"), end) : end]


def _passages(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = passage_end(text, start) if start + PASSAGE_CHARACTERS < len(text) else len(text)
        if len(text[start:end].strip()) >= _FEWEST_CHARACTERS:
            yield text[start:end].strip("\n")
        start = end


def _hash(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
