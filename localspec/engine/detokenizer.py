"""A reply as it grows token by token: its text, and where it ends."""

import codecs
from collections.abc import Sequence

from localspec.engine.decoder import Detokenizer
from localspec.engine.events import FinishReason, Piece


def dangling_length(text: str, markers: Sequence[str]) -> int:
    longest = min(len(text), max(map(len, markers), default=1) - 1)
    for length in range(longest, 0, -1):
        if any(marker.startswith(text[-length:]) for marker in markers):
            return length
    return 0


class IncrementalDetokenizer:
    """This holds back half a character, and text that may turn out to begin a stop string."""

    def __init__(self, detokenizer: Detokenizer, limit: int, stop: Sequence[str]) -> None:
        self._detokenizer = detokenizer
        self._limit = limit
        self._stop = [string for string in stop if string]
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._ready: list[Piece] = []
        self.tokens: list[int] = []
        self.reason: FinishReason | None = None if limit > 0 else "length"
        self.stop: str | None = None

    @property
    def remaining(self) -> int:
        return self._limit - len(self.tokens)

    def add(self, token: int, drafter: str | None) -> None:
        if self._detokenizer.ends_reply(token):
            self.reason = "stop"
            return
        self.tokens.append(token)
        text = self._held + self._utf8.decode(self._detokenizer.piece(token))
        if stops := [(index, each) for each in self._stop if (index := text.find(each)) >= 0]:
            self.reason, (cut, self.stop) = "stop", min(stops)
            text, self._held = text[:cut], ""
        else:
            if self.remaining == 0:
                self.reason = "length"
            cut = len(text) - dangling_length(text, self._stop)
            text, self._held = text[:cut], text[cut:]
        if text:
            self._ready.append(Piece(text, drafter))

    def take_pieces(self) -> tuple[Piece, ...]:
        pieces, self._ready = tuple(self._ready), []
        return pieces

    def take_rest(self) -> tuple[Piece, ...]:
        """Release what was held back. A character that the limit cut in half is dropped."""
        return (Piece(self._held),) if self._held else ()
