"""{"name": ..., "parameters": {...}} as the whole reply, of Llama 3."""

from collections.abc import Sequence

from localspec.pipeline.scanner import Reading, Scanner
from localspec.pipeline.schemas.lark import SPACE, Rules, one_of, quoted, spaced
from localspec.pipeline.tools.base import ToolFormat, json_arguments, record_start
from localspec.pipeline.tools.calls import CallWriter, read_records
from localspec.pipeline.tools.tool import Tool

_TAG = "<|python_tag|>"


class Llama3(ToolFormat):
    name, trigger, separator, only_at_start = "Llama 3", "{", None, True
    openers, tail = (_TAG,), spaced("}")

    def read(self, scanner: Scanner, writer: CallWriter) -> Reading[None]:
        is_tagged = bool((yield from scanner.take(_TAG)))
        yield from read_records(scanner, writer, is_marked=is_tagged)

    def body(self, tool: Tool, rules: Rules) -> str:
        return f"/{record_start(tool)}/ {json_arguments(tool, rules)}"

    def text_and_call(self, tools: Sequence[Tool], call: str, rules: Rules) -> str:
        """Only a tool's name tells a call from an answer that happens to be JSON."""
        start = rf"{SPACE}({quoted(_TAG)})?\{{"
        return one_of(
            [f"{rules.shortest(start + record_start(t))} {json_arguments(t, rules)}" for t in tools]
        )
