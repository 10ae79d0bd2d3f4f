"""Telling a model's reasoning from its answer while both stream."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from localspec.chat.conversation import Message
from localspec.engine.detokenizer import dangling_length
from localspec.engine.events import Piece

# What opens reasoning, and what then closes it.
_BRACKETS = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|channel|>analysis<|message|>": "<|end|>",  # gpt-oss
}
# These come before gpt-oss's answer.
_SPEAKER, _FINAL = "<|start|>assistant", "<|channel|>final<|message|>"
_LEADING = (*_BRACKETS, _SPEAKER, _FINAL, "<|channel|>commentary<|message|>")


class Preamble(NamedTuple):
    """This says what may precede the answer. All is empty if the model does not reason."""

    opener: str = ""
    closer: str = ""
    is_open: bool = False
    """The prompt has begun the reasoning."""
    after_closer: str = ""
    before_answer: str = ""


def preamble_of(template: str, prompt: str) -> Preamble:
    ending = prompt.rstrip()
    for opener, closer in _BRACKETS.items():
        if ending.endswith(opener) or (opener in template and not ending.endswith(closer)):
            framing = (_SPEAKER, _FINAL) if _FINAL in template else ()
            return Preamble(opener, closer, ending.endswith(opener), *framing)
    return Preamble()


class ReasoningSplitter:
    """Markers count only before the answer begins. Inside it they are the model's own words."""

    def __init__(self, prompt: str) -> None:
        self._closer = preamble_of("", prompt).closer  # Some templates open the reasoning.
        self._after_marker = bool(self._closer)
        self._answering = False
        self._held = ""

    def split(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            self._held += piece.text
            for text, reasoning in self._release():
                if text:
                    yield Piece(text, piece.drafter, reasoning)

    def flush(self) -> Iterator[Piece]:
        held, self._held = self._held, ""
        if held:
            yield Piece(held, reasoning=bool(self._closer))

    def _release(self) -> Iterator[tuple[str, bool]]:
        while self._held:
            if self._after_marker:  # White space after a marker is part of it.
                self._held = self._held.lstrip()
                self._after_marker = not self._held
            elif self._answering:
                yield self._take(len(self._held)), False
            elif self._closer and self._closer in self._held:
                thought, _, self._held = self._held.partition(self._closer)
                self._closer, self._after_marker = "", True
                yield thought, True
            elif self._closer:
                yield (
                    self._take(len(self._held) - dangling_length(self._held, [self._closer])),
                    True,
                )
                return
            elif not self._read_opening():
                return

    def _read_opening(self) -> bool:
        """Consume a marker, or begin the answer. Return False if it is too early to tell."""
        start = self._held.lstrip()
        for marker in _LEADING:
            if start.startswith(marker):
                self._held, self._after_marker = start.removeprefix(marker), True
                self._closer = _BRACKETS.get(marker, "")
                return True
        self._answering = not any(marker.startswith(start) for marker in _LEADING)
        return self._answering

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken


def joined(pieces: Iterable[Piece], *, reasoning: bool) -> str:
    return "".join(piece.text for piece in pieces if piece.reasoning == reasoning)


def as_message(reply: str, prompt: str) -> Message:
    splitter = ReasoningSplitter(prompt)
    pieces = [*splitter.split([Piece(reply)]), *splitter.flush()]
    return Message("assistant", joined(pieces, reasoning=False), joined(pieces, reasoning=True))
