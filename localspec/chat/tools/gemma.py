"""<|tool_call>call:NAME{key:VALUE}<tool_call|>, of Gemma 4: JSON with bare keys and raw strings."""

import json
from collections.abc import Mapping

from localspec.chat.lark import literal, until
from localspec.chat.tools.base import (
    ParsedCalls,
    Schema,
    Tool,
    ToolFormat,
    choices_of,
    expect,
    make_call,
    properties_of,
    read_json,
    resolved,
    types_of,
)

_QUOTE, _CLOSER = '<|"|>', "<tool_call|>"
_STRING = r'\s*<\|"\|>(.*?)<\|"\|>'
_SCALARS = {
    "string": f"{literal(_QUOTE)} {until(_QUOTE)}",
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/",
    "boolean": '"true" | "false"',
    "null": '"null" | "None"',
}
_DEEPEST = 4  # of the values that a grammar spells out


class Gemma(ToolFormat):
    name, trigger, calls_stand_alone = "Gemma 4", "<|tool_call>", True
    openers = (trigger,)

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> ParsedCalls:
        opening = expect(r"\s*call:([^\s{]+)", text, start + len(self.trigger))
        arguments, end = _read_value(text, opening.end())
        return [make_call(opening[1], arguments)], expect(r"\s*(<tool_call\|>|\Z)", text, end).end()

    def body(self, tool: Tool) -> str:
        arguments = _rule(tool.schema, tool.schema, _DEEPEST)
        return " ".join([literal(f"call:{tool.name}"), arguments, literal(_CLOSER)])


def _read_value(text: str, at: int) -> tuple[object, int]:
    at = expect(r"\s*", text, at).end()
    if text.startswith(_QUOTE, at):
        string = expect(_STRING, text, at)
        return string[1], string.end()
    if text.startswith("None", at):
        return None, at + len("None")
    if not text.startswith(("{", "["), at):
        return read_json(text, at)
    is_object, items, at = text[at] == "{", list[tuple[str, object]](), at + 1
    while not (end := expect(r"\s*(\})?" if is_object else r"\s*(\])?", text, at))[1]:
        key = ""
        if is_object:
            found = expect(r'\s*(?:<\|"\|>|")?([^:{}]+?)(?:<\|"\|>|")?\s*:', text, at)
            key, at = found[1], found.end()
        value, at = _read_value(text, at)
        items.append((key, value))
        at = expect(r"\s*,?", text, at).end()
    return dict(items) if is_object else [value for _, value in items], end.end()


def _rule(schema: object, root: Schema, depth: int) -> str:
    """It holds a value to its types, its choices and its required keys."""
    schema = resolved(schema, root)
    if choices := choices_of(schema):
        texts = (f"{_QUOTE}{x}{_QUOTE}" if isinstance(x, str) else json.dumps(x) for x in choices)
        return f"({' | '.join(map(literal, texts))})"
    if isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list) and depth:
        return f"({' | '.join(_rule(option, root, depth - 1) for option in options)})"
    types, rules = types_of(schema, root), list[str]()
    inner = depth - 1 if types else min(depth - 1, 0)
    if depth and "array" in (types or {"array"}):
        item = _rule(schema.get("items"), root, inner)
        rules.append(f'"[" ({item} ("," {item})*)? "]"')
    if depth and "object" in (types or {"object"}):
        rules.append(f'"{{" {_members(schema, root, inner)} "}}"')
    rules += [rule for kind, rule in _SCALARS.items() if kind in types or not types]
    return f"({' | '.join(rules or _SCALARS.values())})"


def _members(schema: Schema, root: Schema, depth: int) -> str:
    """Keys are sorted, as the template shows them. The parser does not mind a final comma."""
    if not (properties := sorted(properties_of(schema), key=lambda each: each[0].lower())):
        return f'(/[A-Za-z0-9_]+:/ {_rule({}, root, min(depth, 1))} ","?)*'
    return " ".join(
        f'({literal(f"{key}:")} {_rule(each, root, depth)} ","?){"?" * (not needed)}'
        for key, each, needed in properties
    )
