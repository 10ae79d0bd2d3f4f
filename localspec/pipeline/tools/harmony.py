"""A message to=functions.NAME, of gpt-oss. The recipient may come before or after the channel."""

from collections.abc import Sequence

from localspec.pipeline.harmony import read_header
from localspec.pipeline.scanner import Reading, Scanner
from localspec.pipeline.schemas.lark import ANY, Rules, quoted
from localspec.pipeline.tools.base import ToolFormat, json_arguments
from localspec.pipeline.tools.calls import CallWriter, read_named_call
from localspec.pipeline.tools.tool import Tool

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
