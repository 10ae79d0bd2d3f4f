"""The framing of gpt-oss's replies, which are several messages with a header each."""

from typing import NamedTuple

from localspec.pipeline.scanner import Reading, Scanner

OPENERS = ("<|start|>", "<|channel|>")
_LABELS, _BODY, _RECIPIENT = (*OPENERS, "<|constrain|>"), "<|message|>", "to="
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
FRAMING = (*_LABELS, _BODY, *_ENDS)
_CHANNELS = ("analysis", "commentary", "final")
_WORDS = (*_CHANNELS, "assistant", "json", "code")
_AFTER_A_WORD = (" ", "\n", "<", "{")


class MessageHeader(NamedTuple):
    channel: str = ""
    recipient: str = ""


def read_header(scanner: Scanner) -> Reading[MessageHeader]:
    """Pass whatever framing comes next. Models leave parts of it out, and change their order."""
    channel, recipient, words = "", "", tuple[str, ...]()
    while (word := (yield from scanner.take(*FRAMING, _RECIPIENT, *words))) not in ("", _BODY):
        words = () if word in _ENDS else _WORDS
        if word in _CHANNELS:
            channel = word
        elif word == _RECIPIENT:
            recipient = yield from scanner.read_to(*_AFTER_A_WORD)
        elif word in _LABELS and not (yield from scanner.peek(*_WORDS)):
            yield from scanner.read_to(*_AFTER_A_WORD)
    return MessageHeader(channel, recipient.removeprefix("functions."))
