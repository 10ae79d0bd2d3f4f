"""<|tool_call>call:NAME{key:VALUE}<tool_call|>, of Gemma 4: JSON with bare keys and raw strings."""

import json

from localspec.pipeline.scanner import Reading, Scanner
from localspec.pipeline.schemas.arguments import JsonRules, is_open
from localspec.pipeline.schemas.lark import SPACE, Rules, one_of, quoted, spaced
from localspec.pipeline.schemas.reading import Schema, choices_of, options_of, types_of
from localspec.pipeline.tools.base import ToolFormat
from localspec.pipeline.tools.calls import RAW_QUOTE, CallWriter, read_named_call
from localspec.pipeline.tools.tool import Tool

_CLOSER = "<tool_call|>"
_SCALARS = ("integer", "number", "boolean", "null")


class Gemma(ToolFormat):
    name, trigger, calls_stand_alone = "Gemma 4", "<|tool_call>", True
    openers, tail = (trigger,), spaced(_CLOSER)

    def read(self, scanner: Scanner, writer: CallWriter) -> Reading[None]:
        yield from scanner.expect(self.trigger)
        yield from scanner.expect("call:")
        name = yield from scanner.read_to("{", "<")
        yield from read_named_call(name.strip(), scanner, writer)
        yield from scanner.take(_CLOSER)

    def body(self, tool: Tool, rules: Rules) -> str:
        arguments = _GemmaRules(rules, tool.parameters).value(tool.parameters)
        return f"{spaced(f'call:{tool.name}')} {arguments}"


class _GemmaRules(JsonRules):
    """These rules hold a value to its types, its choices and its required keys."""

    _any_value = ""

    def _structure(self, schema: Schema) -> str:
        if schema.get("properties") and not is_open(schema) and schema.get("type") == "object":
            return "object"
        if schema.get("type") == "array":
            return "array"
        return "anyOf" if options_of(schema) else ""

    def _key(self, key: str) -> str:
        spellings = (quoted(f"{quote}{key}{quote}") for quote in ("", RAW_QUOTE, '"'))
        return f"/{SPACE}({'|'.join(spellings)}):/"

    def _leaf(self, schema: Schema) -> str:
        if choices := choices_of(schema):
            texts = (
                RAW_QUOTE + x + RAW_QUOTE if isinstance(x, str) else json.dumps(x) for x in choices
            )
            return one_of([spaced(text) for text in texts])
        types = types_of(schema, self._root) or {"string", "array", "object", *_SCALARS}
        options = [self._of_type(kind) for kind in sorted(types - set(_SCALARS))]
        if scalars := sorted(types.intersection(_SCALARS)):
            limits = {key: each for key, each in schema.items() if isinstance(each, int | float)}
            options.append(super()._leaf(limits | {"type": scalars}))
        if "null" in types:
            options.append(spaced("None"))
        return one_of(options)

    def _of_type(self, kind: str) -> str:
        if kind == "string":
            return f"{spaced(RAW_QUOTE)} {self._rules.until(RAW_QUOTE)}"
        opener, closer = "[]" if kind == "array" else "{}"
        key = rf"/{SPACE}[^:{{}}<\x22, \t\n][^:{{}}<\x22]{{0,99}}:/ " if kind == "object" else ""
        item = key + self._anything()
        return f"{spaced(opener)} ({item} ({spaced(',')} {item})*)? {spaced(closer)}"

    def _anything(self) -> str:
        if not self._any_value:
            self._any_value = self._rules.new_name()
            self._rules.define(self._any_value, self._leaf({}))
        return self._any_value
