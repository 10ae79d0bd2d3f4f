"""What a format of tool calls is."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence

from localspec.pipeline.scanner import Reading, Scanner
from localspec.pipeline.schemas.arguments import JsonRules
from localspec.pipeline.schemas.lark import ANY, SPACE, Rules, json_rule, quoted
from localspec.pipeline.tools.calls import CallWriter
from localspec.pipeline.tools.tool import Tool


class ToolFormat(ABC):
    """In a grammar, a call is `lead`, `trigger`, its `body` and then `tail`.

    The tools that a grammar is made of have come through `enforceable`.
    """

    name: str
    openers: Sequence[str]
    """The parser looks for a call at each of these."""
    trigger: str
    lead = tail = ""
    separator: str | None = ""
    """This stands between calls. It is None if a message holds only one."""
    only_at_start = False
    calls_stand_alone = False
    """Its templates cannot show an answer beside a call."""

    @abstractmethod
    def read(self, scanner: Scanner, writer: CallWriter) -> Reading[None]:
        """Read the calls at the cursor, or raise ValueError."""

    @abstractmethod
    def body(self, tool: Tool, rules: Rules) -> str: ...

    def text_and_call(self, tools: Sequence[Tool], call: str, rules: Rules) -> str:
        """Return the rule for free text and a call. A trigger that is only mentioned opens none."""
        trigger = quoted(self.trigger)
        opening = rules.shortest(rf"({ANY}[^ `'\"])?{trigger}|{ANY} {trigger}\n")
        return f"{opening} {call}"


def json_arguments(tool: Tool, rules: Rules) -> str:
    if not tool.strict:
        return JsonRules(rules, tool.parameters).value(tool.parameters)
    # What a schema does not list, a model should not make up.
    closed = {"additionalProperties": False} if tool.parameters.get("properties") else {}
    return f'" "? {json_rule({**closed, **tool.parameters})}'


def record_start(tool: Tool) -> str:
    """Return the regular expression for a record, from after its brace to before its arguments."""
    name = quoted(json.dumps(tool.name))
    return f'{SPACE}"name": ?{name},{SPACE}"(arguments|parameters)":'
