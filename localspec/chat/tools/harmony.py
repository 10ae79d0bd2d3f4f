"""A message to=functions.NAME, of gpt-oss. The recipient may come before or after the channel."""

from collections.abc import Sequence

from localspec.chat.harmony import read_header
from localspec.chat.scanner import Reading, Scanner
from localspec.chat.schemas.lark import ANY, Rules, quoted
from localspec.chat.tools.base import ToolFormat, json_arguments
from localspec.chat.tools.calls import CallWriter, read_named_call
from localspec.chat.tools.tool import Tool

_FRAMING = (
    r"( ?<\|channel\|>(commentary|analysis))?(( | ?<\|constrain\|> ?)(json|code))?<\|message\|>"
)


class Harmony(ToolFormat):
    name, lead, trigger = "Harmony", "<|channel|>commentary ", "to=functions."
    openers, separator, calls_stand_alone = (), None, True

    def read(self, scanner: Scanner, writer: CallWriter) -> Reading[None]:
        header = yield from read_header(scanner)
        yield from read_named_call(header.recipient, scanner, writer)

    def body(self, tool: Tool, rules: Rules) -> str:
        return f"/{quoted(tool.name)}{_FRAMING}/ {json_arguments(tool, rules)}"

    def text_and_call(self, tools: Sequence[Tool], call: str, rules: Rules) -> str:
        header = rf"({ANY}(<\|channel\|>[a-z]+|<\|start\|>assistant))? ?"
        return f"{rules.shortest(header + quoted(self.trigger))} {call}"
