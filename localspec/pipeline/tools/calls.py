"""Reading calls that are written as JSON, or nearly so.

Arguments are written out again as they are read, in one layout and with their mistakes mended. So
what streams is always the start of what the whole call holds.
"""

import json
import re
from collections.abc import Callable, Sequence

from localspec.engine.events import CallPart, Piece
from localspec.pipeline.scanner import Reading, Scanner, Sink
from localspec.pipeline.tools.tool import Tool
from localspec.store.records import MAX_NESTING

RAW_QUOTE = '<|"|>'  # Gemma 4's, inside which nothing is escaped
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?")
_FENCES = {"```json": "```", "```JSON": "```", "```": "```", "<tools>": "</tools>"}


class CallWriter:
    """Calls become pieces here. Arguments that come before their tool's name wait for it."""

    def __init__(self, tools: Sequence[Tool], emit: Callable[[Piece], object]) -> None:
        self._tools, self._emit = {tool.name: tool for tool in tools}, emit
        self._tool = self._early = ""
        self.has_written = False
        self.unfinished = ""
        """Part of a call of this tool has been emitted."""

    def name(self, name: object) -> Tool:
        if self._tool or not isinstance(name, str) or name not in self._tools:
            raise ValueError("no such tool")
        self._tool = name
        if self._early:
            self.write("")
        return self._tools[name]

    def write(self, text: str) -> None:
        text, self._early = self._early + text, ""
        if not self._tool:
            self._early = text
        elif text:
            self.has_written, self.unfinished = True, self._tool
            self._emit(Piece(text, call=CallPart(self._tool)))

    def end(self) -> None:
        if not self._tool:
            raise ValueError("the call names no tool")
        self._emit(Piece("", call=CallPart(self._tool, "whole")))
        self._tool = self.unfinished = ""


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_named_call(name: str, scanner: Scanner, writer: CallWriter) -> Reading[None]:
    writer.name(name)
    yield from _read_arguments(scanner, writer)
    writer.end()


def read_records(scanner: Scanner, writer: CallWriter, *, is_marked: bool = True) -> Reading[None]:
    """Read {"name": ..., "arguments": ...}, or several of them, in a list or not."""
    is_list = yield from scanner.take("[")
    while True:
        yield from _read_record(scanner, writer, is_marked=is_marked)
        yield from scanner.take(",", ";")
        if not (yield from scanner.peek("{")):
            break
    if is_list:
        yield from scanner.take("]")


def read_bare_calls(scanner: Scanner, writer: CallWriter) -> Reading[None]:
    """Read a reply that is nothing but calls, as JSON with or without a fence around it."""
    while True:
        fence = yield from scanner.take(*_FENCES)
        yield from read_records(scanner, writer, is_marked=False)
        if fence:
            yield from scanner.take(_FENCES[fence])
        if (yield from scanner.is_at_end()):
            return


def read_value(scanner: Scanner, write: Sink, depth: int = 0) -> Reading[None]:
    if depth > MAX_NESTING // 2:  # A client must be able to send it back.
        raise ValueError("nested too deeply")
    opener = yield from scanner.take("{", "[", '"', RAW_QUOTE)
    if opener in ('"', RAW_QUOTE):
        yield from _read_string(scanner, write, opener)
    elif opener:
        closer, separator = "}" if opener == "{" else "]", ""
        write(opener)
        while not (yield from scanner.take(closer)):
            write(separator)
            if opener == "{":
                write(f'"{escaped((yield from _read_key(scanner)))}": ')
            yield from read_value(scanner, write, depth + 1)
            if not (yield from scanner.peek(closer)):
                yield from scanner.expect(",")
            separator = ", "
        write(closer)
    else:
        word = (yield from scanner.read_to(",", "}", "]", "<")).strip()
        if not _SCALAR.fullmatch(word := PYTHON_WORDS.get(word, word)):
            raise ValueError("expected a value")
        write(word)


def parse_value(text: str) -> str:
    """Return a whole text as JSON, or raise ValueError."""
    scanner, parts = Scanner(), list[str]()
    scanner.text, scanner.has_ended = text.strip(), True
    next(read_value(scanner, parts.append), None)
    if scanner.at < len(scanner.text):
        raise ValueError("more follows the value")
    return "".join(parts)


def _read_record(scanner: Scanner, writer: CallWriter, *, is_marked: bool) -> Reading[None]:
    yield from scanner.expect("{")
    missing = {"name", "arguments"}
    while missing and not (yield from scanner.peek("}")):
        key = yield from _read_key(scanner)
        if (key := "arguments" if key == "parameters" else key) not in (*missing, "type", "id"):
            raise ValueError("this is no call")
        missing.discard(key)
        if key == "arguments":
            yield from _read_arguments(scanner, writer)
        elif key == "name":
            writer.name((yield from _whole_value(scanner)))
        else:
            yield from _whole_value(scanner)
        yield from scanner.take(",")
    if "arguments" in missing:
        if not is_marked:  # Nothing else tells a call from an answer that happens to be JSON.
            raise ValueError("this is no call")
        writer.write("{}")
    writer.end()
    if (yield from scanner.take('"id":', '"type":')):
        yield from _whole_value(scanner)
    yield from scanner.take("}")


def _read_arguments(scanner: Scanner, writer: CallWriter) -> Reading[None]:
    """Some models write the object inside a string."""
    if (yield from scanner.peek("{")):
        yield from read_value(scanner, writer.write)
        return
    value = yield from _whole_value(scanner)
    if not (text := parse_value(str(value or "{}"))).startswith("{"):
        raise ValueError("expected an object")
    writer.write(text)


def _read_key(scanner: Scanner) -> Reading[str]:
    if (yield from scanner.peek('"', RAW_QUOTE)):
        key = str((yield from _whole_value(scanner)))
    elif not (key := (yield from scanner.read_to(":", "{", "}", "<", '"')).strip()):
        raise ValueError("expected a key")
    yield from scanner.expect(":")
    return key


def _whole_value(scanner: Scanner) -> Reading[object]:
    parts: list[str] = []
    yield from read_value(scanner, parts.append, MAX_NESTING // 2)
    value: object = json.loads("".join(parts))
    return value


def _read_string(scanner: Scanner, write: Sink, quote: str) -> Reading[None]:
    """Models often leave a line break unescaped, or escape what JSON does not."""
    write('"')
    markers = [quote] if quote == RAW_QUOTE else [quote, "\\"]
    while (yield from scanner.pass_to(markers, lambda text: write(escaped(text)))) == "\\":
        escape = yield from scanner.take_count(2)
        if escape == "\\u":
            escape += yield from scanner.take_count(4)
            if re.match(r"(?i)\\ud[89ab]", escape) and (yield from scanner.take_here("\\u")):
                escape += "\\u" + (yield from scanner.take_count(4))  # the other half of a pair
            write(escaped(json.loads(f'"{escape}"').encode(errors="replace").decode()))
        else:
            write(escape if escape[1] in '"\\/bfnrt' else escaped(escape.replace("\\'", "'")))
    yield from scanner.expect(quote)
    write('"')
