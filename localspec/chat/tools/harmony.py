"""A message to=functions.NAME, of gpt-oss. The recipient may come before or after the channel."""

from collections.abc import Mapping

from localspec.chat.lark import literal
from localspec.chat.tools.base import ParsedCalls, Tool, ToolFormat, expect, make_call, read_json

_HEADER = (
    r"(?:<\|end\|>)?(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)?\s*"
    r"(?:to=(?:functions\.)?([^\s<]+)[^{\n]*?)?<\|message\|>"
)


class Harmony(ToolFormat):
    name, lead, trigger = "Harmony", "<|channel|>commentary ", "to=functions."
    openers = (trigger, "<|end|>", "<|start|>", "<|channel|>")
    separator, calls_stand_alone = None, True

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> ParsedCalls:
        header = expect(_HEADER, text, start)
        if header[1] is None:  # The answer goes on in another message.
            return [], header.end()
        arguments, end = read_json(text, header.end())
        return [make_call(header[1], arguments)], end

    def body(self, tool: Tool) -> str:
        framing = r"/(<\|channel\|>commentary)?(( | ?<\|constrain\|>)json)?<\|message\|>/"
        return " ".join([literal(tool.name), framing, tool.json_arguments])
