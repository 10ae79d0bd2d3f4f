"""What a format of tool calls is."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from localspec.chat.conversation import ToolCall
from localspec.chat.lark import json_rule

Schema = Mapping[str, Any]
ParsedCalls = tuple[list[ToolCall], int]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema = field(default_factory=dict)
    strict: bool = False
    """Its arguments must match `parameters`."""

    @property
    def schema(self) -> dict[str, Any]:
        return {"type": "object", "properties": {}, **self.parameters}

    @property
    def json_arguments(self) -> str:
        """Return a grammar's rule. What a schema does not list, a model should not make up."""
        closed = {"additionalProperties": False} if self.schema["properties"] else {}
        return json_rule(closed | self.schema, lenient=not self.strict)


class ToolFormat(ABC):
    """In a grammar, a call is `lead`, `trigger` and then its `body`."""

    name: str
    openers: Sequence[str]
    trigger: str
    lead = ""
    separator: str | None = ""
    """This stands between calls. It is None if a message holds only one."""
    only_at_start = False
    calls_stand_alone = False
    """Its templates cannot show an answer beside a call."""

    @abstractmethod
    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> ParsedCalls:
        """Parse the calls at `start`, and say where they end. Raise ValueError if none is whole."""

    @abstractmethod
    def body(self, tool: Tool) -> str: ...


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON")


# Models often leave a line break in a string unescaped.
_JSON = json.JSONDecoder(strict=False, parse_constant=_no_constant)


def expect(pattern: str, text: str, at: int) -> re.Match[str]:
    if found := re.compile(pattern, re.DOTALL).match(text, at):
        return found
    raise ValueError(f"expected {pattern}")


def read_json(text: str, at: int) -> tuple[Any, int]:
    return _JSON.raw_decode(text, expect(r"\s*", text, at).end())


def make_call(name: object, arguments: object) -> ToolCall:
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    if not name or not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("expected a name and an object")
    return ToolCall(name, arguments)


def calls_in(value: object) -> list[ToolCall]:
    records: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(record, dict) for record in records):
        raise ValueError("expected objects")
    return [
        make_call(record.get("name"), record.get("arguments", record.get("parameters", {})))
        for record in records
    ]


def resolved(schema: object, root: Schema) -> Schema:
    if not isinstance(schema, dict):
        return {}
    target: object = root
    if not isinstance(reference := schema.get("$ref"), str):
        return schema
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else {}


def properties_of(schema: Schema) -> list[tuple[str, object, bool]]:
    properties, required = schema.get("properties"), schema.get("required")
    needed = required if isinstance(required, list) else []
    listed = properties.items() if isinstance(properties, dict) else ()
    return [(name, each, name in needed) for name, each in listed]


def types_of(schema: object, root: Schema, *, depth: int = 3) -> set[str]:
    """Return the JSON types that a schema allows, or nothing if it does not say."""
    schema = resolved(schema, root)
    kind, options = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    if kind is None and isinstance(options, list) and depth:
        return {each for option in options for each in types_of(option, root, depth=depth - 1)}
    if kind is None and any(isinstance(each, str) for each in choices_of(schema)):
        return {"string"}
    return {each for each in (kind if isinstance(kind, list) else [kind]) if isinstance(each, str)}


def choices_of(schema: Schema) -> list[Any]:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else []
