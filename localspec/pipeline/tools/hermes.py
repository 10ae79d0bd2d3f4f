"""<tool_call>{"name": ..., "arguments": {...}}</tool_call>, of Hermes, Qwen2.5 and Qwen3."""

import json

from localspec.pipeline.scanner import Reading, Scanner
from localspec.pipeline.schemas.lark import Rules, one_of, spaced
from localspec.pipeline.tools.base import ToolFormat, json_arguments, record_start
from localspec.pipeline.tools.calls import CallWriter, read_records
from localspec.pipeline.tools.tool import Tool

_CLOSER = "</tool_call>"


class Hermes(ToolFormat):
    name, trigger, separator = "Hermes", "<tool_call>", "\n"
    openers, tail = (trigger,), spaced("}", _CLOSER)

    def read(self, scanner: Scanner, writer: CallWriter) -> Reading[None]:
        yield from scanner.expect(self.trigger)
        yield from read_records(scanner, writer)
        yield from scanner.take(_CLOSER)

    def body(self, tool: Tool, rules: Rules) -> str:
        arguments, name = rules.add(json_arguments(tool, rules)), json.dumps(tool.name)
        options = [f"/{record_start(tool)}/ {arguments}"]
        options.append(f"""{spaced('"arguments":')} {arguments} {spaced(",", '"name":', name)}""")
        return f"{spaced('{')} {one_of(options)}"
