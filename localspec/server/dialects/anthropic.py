"""Anthropic's /v1/messages, and its count_tokens."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from localspec.chat.conversation import Message, Role, ToolCall
from localspec.chat.request import ChatRequest
from localspec.chat.tools.base import Tool
from localspec.server.dialects.message_writer import MessageWriter
from localspec.server.dialects.options import Body
from localspec.server.dialects.parsing import (
    Count,
    Effort,
    Json,
    convert,
    read_stops,
    reasoning_level,
    text_of,
    tool_fields,
)
from localspec.server.dialects.writer import Writer
from localspec.server.failures import unsupported

# Claude Code leads its system prompt with this line. It changes, and would spoil the cached prefix.
_BILLING_STAMP = "x-anthropic-billing-header:"
_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class _Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Json]


class _ToolUse(Struct):
    id: str
    name: str
    input: Json


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[Json] | None = None
    is_error: bool | None = None


class _Tool(Struct):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


class _Choice(Struct):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _Output(Struct):
    effort: Effort | None = None
    format: _Format | None = None


class MessageBody(Body, kw_only=True):
    messages: Annotated[list[_Turn], Meta(min_length=1)]
    system: str | list[Json] = ""
    max_tokens: Count | None = None
    stop_sequences: list[str] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    tool_choice: _Choice = field(default_factory=_Choice)
    thinking: _Thinking | None = None
    output_config: _Output = field(default_factory=_Output)
    output_format: _Format | None = None

    def to_request(self) -> ChatRequest:
        system = text_of(self.system, "system")
        if system.startswith(_BILLING_STAMP):
            system = system.partition("\n")[2]
        messages = [Message("system", system)] if system else []
        for index, turn in enumerate(self.messages):
            messages += _messages(turn.role, turn.content, f"messages[{index}].content")
        choice, format_ = self.tool_choice, self.output_config.format or self.output_format
        tools = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)]
        only = [choice.name] if choice.type == "tool" else []
        parallel = not (choice.disable_parallel_tool_use or only)
        return ChatRequest(
            messages=messages,
            max_tokens=self.max_tokens,
            stop=read_stops(self.stop_sequences, "stop_sequences"),
            reasoning=self._reasoning(),
            schema=format_.schema if format_ else None,
            **tool_fields(tools, _MODES[choice.type], only, parallel),
            **self.common(),
        )

    def writer(self, model: str, prompt_tokens: int) -> Writer:
        return MessageWriter(model, prompt_tokens, self.stop_sequences)

    def _reasoning(self) -> str | None:
        if self.thinking and self.thinking.type == "disabled":
            return "off"
        return reasoning_level(self.output_config.effort) or ("on" if self.thinking else None)


def _messages(role: Role, content: str | Sequence[Json], place: str) -> Iterator[Message]:
    """Yield a message for each block. Those of one role in a row become one later."""
    if isinstance(content, str) or not content:
        yield Message(role, text_of(content, place))
        return
    for index, block in enumerate(content):
        where = f"{place}[{index}]"
        match kind := block.get("type"):
            case "text":
                yield Message(role, convert(block.get("text"), str, f"{where}.text"))
            case "thinking":
                yield Message(role, "", convert(block.get("thinking"), str, f"{where}.thinking"))
            case "redacted_thinking":
                yield Message(role, "")
            case "tool_use":
                use = convert(block, _ToolUse, where)
                yield Message(role, "", calls=(ToolCall(use.name, use.input, use.id),))
            case "tool_result":
                result = convert(block, _ToolResult, where)
                text = text_of(result.content, f"{where}.content")
                text = f"Error: {text}" if result.is_error else text
                yield Message("tool", text, call_id=result.tool_use_id)
            case _:
                raise unsupported(where, "Send text only.", what=f"the `{kind}` block at `{where}`")


def _tool(tool: Json, place: str) -> Tool:
    if (kind := tool.get("type")) not in (None, "custom"):
        fix = "Offer only tools with an `input_schema`."
        raise unsupported(place, fix, what=f"the `{kind}` tool at `{place}`")
    read = convert(tool, _Tool, place)
    return Tool(read.name, read.description or "", read.input_schema, bool(read.strict))
