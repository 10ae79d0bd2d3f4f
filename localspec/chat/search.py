"""Finding a saved chat by the words in it."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from localspec.chat.library import ListedChat

_MOST_EXCERPTS, _BEFORE, _AFTER = 3, 30, 60  # The last two are in characters.


class Excerpt(NamedTuple):
    turn: int | None
    part: str
    text: str


class ChatSearch:
    """A chat matches if it has each of the words somewhere, in any letter case."""

    def __init__(self, text: str) -> None:
        self.words = _tidy(text).split()
        # An excerpt is cut around the whole phrase, or else around the longest word.
        wanted = (" ".join(self.words), *sorted(self.words, key=len, reverse=True))
        self._patterns = [re.compile(re.escape(each), re.IGNORECASE) for each in wanted]

    def excerpts(self, listed: ListedChat) -> list[Excerpt]:
        """Return those of the parts that match best, or none if a word is missing."""
        parts = [Excerpt(turn, part, _tidy(text)) for turn, part, text in _parts(listed)]
        finds = {part: [it.search(part.text) for it in self._patterns] for part in parts}
        if not all(map(any, list(zip(*finds.values(), strict=True))[1:])):
            return []
        ranked = sorted(finds.items(), key=lambda item: item[1].count(None))[:_MOST_EXCERPTS]
        return [
            part._replace(text=_around(next(filter(None, found))))
            for part, found in ranked
            if any(found)
        ]


def _parts(listed: ListedChat) -> Iterator[tuple[int | None, str, str]]:
    conversation = listed.chat.conversation
    for number, turn in enumerate(conversation.turns, 1):
        yield number, "question", turn.question
        yield number, "answer", turn.answer
        yield number, "reasoning", turn.reasoning
    yield None, "system message", conversation.system or ""
    yield None, "name", listed.path.stem


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _around(found: re.Match[str]) -> str:
    start, end, text = max(0, found.start() - _BEFORE), found.end() + _AFTER, found.string
    return f"{'…' if start else ''}{text[start:end]}{'…' if end < len(text) else ''}"
