"""{"name": ..., "parameters": {...}} as the whole reply, of Llama 3."""

import json
from collections.abc import Mapping

from localspec.chat.lark import literal
from localspec.chat.tools.base import ParsedCalls, Tool, ToolFormat, calls_in, expect, read_json

_TAG = "<|python_tag|>"


class Llama3(ToolFormat):
    name, trigger, separator, only_at_start = "Llama 3", "{", None, True
    openers = (trigger, _TAG)

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> ParsedCalls:
        is_tagged = text.startswith(_TAG, start)
        value, end = read_json(text, start + len(_TAG) * is_tagged)
        calls = calls_in(value)
        # Nothing else tells a call from an answer that happens to be JSON.
        if not is_tagged and any(call.name not in tools for call in calls):
            raise ValueError("no such tool")
        return calls, expect(r"\s*;?", text, end).end()

    def body(self, tool: Tool) -> str:
        opening = literal(f'"name": {json.dumps(tool.name)}, "parameters": ')
        return " ".join([opening, tool.json_arguments, literal("}")])
