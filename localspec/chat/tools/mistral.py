"""[TOOL_CALLS]NAME[ARGS]{...}, with or without an id, and the JSON list of older Mistral models."""

import json
from collections.abc import Mapping

from localspec.chat.lark import literal
from localspec.chat.tools.base import (
    ParsedCalls,
    Tool,
    ToolFormat,
    calls_in,
    expect,
    make_call,
    read_json,
)

_TRIGGER = "[TOOL_CALLS]"


class Mistral(ToolFormat):
    name, trigger, openers = "Mistral", _TRIGGER, (_TRIGGER,)

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> ParsedCalls:
        found = expect(r"\s*([^\[\s]+)(\[CALL_ID\]\w*)?\[ARGS\]", text, start + len(_TRIGGER))
        arguments, end = read_json(text, found.end())
        return [make_call(found[1], arguments)], end

    def body(self, tool: Tool) -> str:
        call_id = f"({literal('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
        return " ".join([literal(tool.name), call_id, literal("[ARGS]"), tool.json_arguments])


class MistralList(ToolFormat):
    name, trigger, openers, separator = "Mistral list", _TRIGGER, (_TRIGGER,), None

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> ParsedCalls:
        value, end = read_json(text, start + len(_TRIGGER))
        return calls_in(value), end

    def body(self, tool: Tool) -> str:
        opening = literal(f'[{{"name": {json.dumps(tool.name)}, "arguments": ')
        call_id = r'/, "id": "[a-zA-Z0-9]{9}"/?'
        return " ".join([opening, tool.json_arguments, call_id, literal("}]")])
