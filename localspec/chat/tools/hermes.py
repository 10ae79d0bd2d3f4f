"""<tool_call>{"name": ..., "arguments": {...}}</tool_call>, of Hermes, Qwen2.5 and Qwen3."""

import json
from collections.abc import Mapping

from localspec.chat.lark import literal
from localspec.chat.tools.base import ParsedCalls, Tool, ToolFormat, calls_in, expect, read_json


class Hermes(ToolFormat):
    name, trigger, separator = "Hermes", "<tool_call>", "\n"
    openers = (trigger,)

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> ParsedCalls:
        value, end = read_json(text, start + len(self.trigger))
        return calls_in(value), expect(r"\s*(</tool_call>|\Z)", text, end).end()

    def body(self, tool: Tool) -> str:
        opening = literal(f'\n{{"name": {json.dumps(tool.name)}, "arguments": ')
        return " ".join([opening, tool.json_arguments, literal("}\n</tool_call>")])
