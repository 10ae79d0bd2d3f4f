"""[TOOL_CALLS]NAME[ARGS]{...}, with or without an id, and the JSON list of older Mistral models."""

from localspec.pipeline.scanner import Reading, Scanner
from localspec.pipeline.schemas.lark import SPACE, Rules, quoted, spaced
from localspec.pipeline.tools.base import ToolFormat, json_arguments, record_start
from localspec.pipeline.tools.calls import CallWriter, read_named_call, read_records
from localspec.pipeline.tools.tool import Tool

_TRIGGER, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class Mistral(ToolFormat):
    name, trigger, openers = "Mistral", _TRIGGER, (_TRIGGER,)

    def read(self, scanner: Scanner, writer: CallWriter) -> Reading[None]:
        yield from scanner.expect(_TRIGGER)
        name = yield from scanner.read_to("[", "{")
        if (yield from scanner.take(_ID)):
            yield from scanner.read_to("[")
        yield from scanner.take(_ARGUMENTS)
        yield from read_named_call(name.strip(), scanner, writer)

    def body(self, tool: Tool, rules: Rules) -> str:
        call_id = f"({quoted(_ID)}[a-zA-Z0-9]{{1,16}})?"
        start = f"/{SPACE}{quoted(tool.name)}{call_id}{quoted(_ARGUMENTS)}/"
        return f"{start} {json_arguments(tool, rules)}"


class MistralList(ToolFormat):
    name, trigger, openers, separator = "Mistral list", _TRIGGER, (_TRIGGER,), None
    tail = rf'/(, "id": "[a-zA-Z0-9]{{9}}")?{SPACE}\}}{SPACE}\]/'

    def read(self, scanner: Scanner, writer: CallWriter) -> Reading[None]:
        yield from scanner.expect(_TRIGGER)
        yield from read_records(scanner, writer)

    def body(self, tool: Tool, rules: Rules) -> str:
        return f"{spaced('[', '{')} /{record_start(tool)}/ {json_arguments(tool, rules)}"
