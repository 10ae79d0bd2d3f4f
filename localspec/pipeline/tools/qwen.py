"""<function=NAME><parameter=KEY>VALUE</parameter></function>, of Qwen3-Coder and Qwen3.5 on.

A value has no quotes, so only its schema tells the text "7" from the number, and only what follows
a closing tag tells it from the value's own text. Models sometimes leave that tag out.
"""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress

from localspec.pipeline.scanner import Reading, Scanner, Sink
from localspec.pipeline.schemas.arguments import JsonRules, is_open
from localspec.pipeline.schemas.lark import SPACE, AnyOrder, Rules, one_of, quoted, spaced
from localspec.pipeline.schemas.reading import (
    Schema,
    choices_of,
    kinds_of,
    properties_of,
    resolved,
    types_of,
)
from localspec.pipeline.tools.base import ToolFormat
from localspec.pipeline.tools.calls import (
    PYTHON_WORDS,
    CallWriter,
    escaped,
    parse_value,
    read_records,
    read_value,
)
from localspec.pipeline.tools.tool import Tool

_CALL, _FUNCTION, _PARAMETER = "<tool_call>", "<function=", "<parameter="
_CALL_END, _FUNCTION_END, _PARAMETER_END = "</tool_call>", "</function>", "</parameter>"
_VALUE_ENDS = (_PARAMETER_END, *(f"\n{tag}" for tag in (_PARAMETER_END, _PARAMETER, _FUNCTION_END)))
_AFTER_A_VALUE = (_PARAMETER, _FUNCTION_END, _CALL_END)
_MOST_WATCHED = 32  # A grammar looks for so many keys at once, inside a value that is not closed.


class QwenXml(ToolFormat):
    name, trigger, separator = "Qwen XML", _CALL, "\n"
    openers, tail = (_CALL, _FUNCTION), f"{spaced(_CALL_END)}?"

    def read(self, scanner: Scanner, writer: CallWriter) -> Reading[None]:
        if (yield from scanner.take(_CALL)) and (yield from scanner.peek("{")):
            yield from read_records(scanner, writer)  # as earlier Qwen models wrote it
        while (yield from scanner.take(_FUNCTION)):
            yield from _read_function(scanner, writer)
        if not writer.has_written:
            raise ValueError("expected a function")
        yield from scanner.take(_CALL_END)

    def body(self, tool: Tool, rules: Rules) -> str:
        """One rule follows a value that has ended, and another is inside a text."""
        root, values = tool.parameters, JsonRules(rules, tool.parameters)
        members, between, inside = properties_of(root), rules.new_name(), rules.new_name()
        order = AnyOrder([is_required for _, _, is_required in members])
        after_value = [order.end(one_of([spaced(_FUNCTION_END), spaced(_CALL_END)]))]
        closed, left_open = (rules.until(f"\n{tag}") for tag in (_PARAMETER_END, _FUNCTION_END))
        in_text = [f"{closed} {between}::_", order.end(left_open)]
        for index, (key, schema, _) in enumerate(members):
            tag, value = f"{_PARAMETER}{key}>", _typed_value(schema, root, values)
            then = between if value else inside
            after_value.append(order.member(index, f"{spaced(tag)} {value}", then))
            if index < _MOST_WATCHED:
                opening = rules.until(f"\n{tag}")
                in_text.append(order.member(index, f"{opening} {value}", then))
        if not members or is_open(root):
            after_value.append(rf"/{SPACE}{quoted(_PARAMETER)}[^>\n]{{1,99}}>/ {inside}::_")
        rules.define(f"{between}::_", " | ".join(after_value))
        rules.define(f"{inside}::_", " | ".join(in_text))
        return f"{spaced(f'{_FUNCTION}{tool.name}>')} {between}::0x0"


def _typed_value(schema: object, root: Schema, values: JsonRules) -> str:
    """Return the rule for a value and its closing tag, or nothing if it may be any text."""
    types = types_of(schema, root) or {"string"}
    if choices := choices_of(resolved(schema, root)):
        options = [spaced(_spelling(each)) for each in choices]
    elif "string" in types:
        return ""
    else:
        words = (word for word, text in PYTHON_WORDS.items() if kinds_of(json.loads(text)) & types)
        options = [values.value(schema), *map(spaced, words)]
    return f"{one_of(options)} {spaced(_PARAMETER_END)}?"


def _read_function(scanner: Scanner, writer: CallWriter) -> Reading[None]:
    root = writer.name((yield from _read_tag(scanner))).schema
    schemas = {key: resolved(schema, root) for key, schema, _ in properties_of(root)}
    waiting, separator = set(schemas), ""
    writer.write("{")
    while (yield from scanner.take(_PARAMETER)):
        key = yield from _read_tag(scanner)
        waiting.discard(key)
        writer.write(f'{separator}"{escaped(key)}": ')
        types, choices = types_of(schemas.get(key), root), choices_of(schemas.get(key, {}))
        if exact := (yield from _read_exact(scanner, types, choices)):
            writer.write(exact)
        elif types == {"string"}:
            writer.write('"')
            yield from _read_text(scanner, lambda text: writer.write(escaped(text)), waiting)
            writer.write('"')
        else:
            parts: list[str] = []
            yield from _read_text(scanner, parts.append, waiting)
            writer.write(_typed("".join(parts), types))
        separator = ", "
    if not (yield from scanner.is_at_end()) and not (yield from scanner.peek(_CALL_END)):
        yield from scanner.expect(_FUNCTION_END)
    writer.write("}")
    writer.end()


def _read_exact(scanner: Scanner, types: set[str], choices: Sequence[object]) -> Reading[str]:
    """Return as JSON a value that shows its own end: one of the choices, or what is no text."""
    start, parts = scanner.at, list[str]()
    with suppress(ValueError):
        if choices:
            spelled = {_spelling(choice).strip(): choice for choice in choices}
            parts.append(
                json.dumps(spelled[(yield from scanner.expect(*spelled))], ensure_ascii=False)
            )
        elif types and "string" not in types:
            yield from read_value(scanner, parts.append, depth=1)
        if parts and (
            (yield from scanner.take(_PARAMETER_END)) or (yield from scanner.peek(*_AFTER_A_VALUE))
        ):
            return "".join(parts)
    scanner.at = start
    return ""


def _spelling(choice: object) -> str:
    return choice if isinstance(choice, str) else json.dumps(choice)


def _read_tag(scanner: Scanner) -> Reading[str]:
    name = yield from scanner.read_to(">", "\n")
    if not (yield from scanner.take_here(">")):
        raise ValueError("the tag is not closed")
    return name.strip()


def _read_text(scanner: Scanner, sink: Sink, waiting: Collection[str]) -> Reading[None]:
    """The line break on each side of a value belongs to its tags."""
    is_first = True

    def without_first_break(text: str) -> None:
        nonlocal is_first
        sink(text.removeprefix("\n") if is_first else text)
        is_first = False

    while marker := (yield from scanner.pass_to(_VALUE_ENDS, without_first_break)):
        start, end = scanner.at, scanner.at + len(marker)
        scanner.at = end
        if (yield from _ends_value(scanner, marker, waiting)):
            scanner.at = end if marker.endswith(_PARAMETER_END) else start
            return
        scanner.at = end
        without_first_break(marker)
    raise ValueError("the value does not end")


def _ends_value(scanner: Scanner, marker: str, waiting: Collection[str]) -> Reading[bool]:
    """Judge by what follows the marker. One that is out of place must be borne out by more."""
    if marker.endswith(_PARAMETER):
        return (yield from scanner.read_to(">", "\n")) in waiting
    if marker.endswith(_PARAMETER_END):
        if (yield from scanner.peek(*(_AFTER_A_VALUE if marker[0] == "\n" else [_PARAMETER]))):
            return True
        if (yield from scanner.take(_FUNCTION_END)) and (yield from scanner.peek(_CALL_END)):
            return True
    yield from scanner.take(_CALL_END)
    return (yield from scanner.is_at_end()) or bool((yield from scanner.peek(_CALL, _FUNCTION)))


def _typed(text: str, types: set[str]) -> str:
    """Return the value as JSON."""
    with suppress(ValueError):
        kinds = kinds_of(json.loads(parsed := parse_value(text)))
        if "string" not in kinds and ("string" not in types or kinds & types):
            return parsed
    return f'"{escaped(text)}"'
