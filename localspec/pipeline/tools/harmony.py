"""gpt-oss's replies, which are several messages with a header each.

A call is a message to=functions.NAME. The recipient may come before or after the channel.
"""

from collections.abc import Sequence
from typing import NamedTuple

from localspec.pipeline.scanner import Reading, Scanner
from localspec.pipeline.schemas.lark import ANY, Rules, quoted
from localspec.pipeline.tools.base import ToolFormat, json_arguments
from localspec.pipeline.tools.calls import CallWriter, read_named_call
from localspec.pipeline.tools.tool import Tool

OPENERS = ("<|start|>", "<|channel|>")
_LABELS, _BODY, _RECIPIENT = (*OPENERS, "<|constrain|>"), "<|message|>", "to="
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
FRAMING = (*_LABELS, _BODY, *_ENDS)
_CHANNELS = ("analysis", "commentary", "final")
_WORDS = (*_CHANNELS, "assistant", "json", "code")
_AFTER_A_WORD = (" ", "\n", "<", "{")
_AFTER_THE_NAME = (
    r"( ?<\|channel\|>(commentary|analysis))?(( | ?<\|constrain\|> ?)(json|code))?<\|message\|>"
)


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


class Harmony(ToolFormat):
    name, lead, trigger = "Harmony", "<|channel|>commentary ", "to=functions."
    openers, separator, calls_stand_alone = (), None, True

    def read(self, scanner: Scanner, writer: CallWriter) -> Reading[None]:
        header = yield from read_header(scanner)
        yield from read_named_call(header.recipient, scanner, writer)

    def body(self, tool: Tool, rules: Rules) -> str:
        return f"/{quoted(tool.name)}{_AFTER_THE_NAME}/ {json_arguments(tool, rules)}"

    def text_and_call(self, tools: Sequence[Tool], call: str, rules: Rules) -> str:
        header = rf"({ANY}(<\|channel\|>[a-z]+|<\|start\|>assistant))? ?"
        return f"{rules.shortest(header + quoted(self.trigger))} {call}"
