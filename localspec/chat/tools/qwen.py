"""<function=NAME><parameter=KEY>VALUE</parameter></function>, of Qwen3-Coder and Qwen3.5 on.

A value has no quotes, so only its schema tells the text "7" from the number.
"""

import json
from collections.abc import Mapping
from contextlib import suppress

from localspec.chat.conversation import ToolCall
from localspec.chat.lark import json_rule, literal, until
from localspec.chat.tools.base import (
    ParsedCalls,
    Schema,
    Tool,
    ToolFormat,
    choices_of,
    expect,
    properties_of,
    read_json,
    resolved,
    types_of,
)

_OPENING = r"(<tool_call>\s*)?<function=([^>\s]+)>"
_PARAMETER = r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(<parameter=|</function>))"
_CLOSING = r"\s*</function>(\s*</tool_call>)?"
_VALUE_END = "\n</parameter>\n"
_PYTHON = {"True": True, "False": False, "None": None}  # as the templates print them


class QwenXml(ToolFormat):
    name, trigger, separator = "Qwen XML", "<tool_call>", "\n"
    openers = (trigger, "<function=")

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> ParsedCalls:
        opening = expect(_OPENING, text, start)
        name, at, arguments = opening[2], opening.end(), dict[str, object]()
        root = tools.get(name, Tool(name)).schema
        schemas = {key: schema for key, schema, _ in properties_of(root)}
        with suppress(ValueError):
            while found := expect(_PARAMETER, text, at):
                arguments[found[1]] = _typed(found[2], types_of(schemas.get(found[1]), root))
                at = found.end()
        return [ToolCall(name, arguments)], expect(_CLOSING, text, at).end()

    def body(self, tool: Tool) -> str:
        parameters = []
        for key, schema, needed in properties_of(tool.schema):
            tag = literal(f"<parameter={key}>\n")
            parameters.append(f"({tag} {_value(schema, tool)}){'?' * (not needed)}")
        opening, closing = f"\n<function={tool.name}>\n", "</function>\n</tool_call>"
        return " ".join([literal(opening), *parameters, literal(closing)])


def _typed(text: str, types: set[str]) -> object:
    if types == {"string"}:
        return text
    try:
        value, end = read_json(text, 0)
    except ValueError:
        value, end = _PYTHON.get(text.strip(), text), len(text)
    is_text = "string" in types and not _kinds(value) & types
    return text if is_text or isinstance(value, str) or text[end:].strip() else value


def _kinds(value: object) -> set[str]:
    kinds = {bool: "boolean", int: "integer number", float: "number", list: "array", dict: "object"}
    return set(kinds.get(type(value), "null").split())


def _value(schema: object, tool: Tool) -> str:
    root: Schema = tool.schema
    if choices := choices_of(resolved(schema, root)):
        texts = (each if isinstance(each, str) else json.dumps(each) for each in choices)
        return f"({' | '.join(literal(text + _VALUE_END) for text in texts)})"
    if "string" in (types_of(schema, root) or {"string"}):
        return until(_VALUE_END)
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    rule = json_rule({**definitions, **resolved(schema, root)}, lenient=not tool.strict)
    return f"{rule} {literal(_VALUE_END)}"
