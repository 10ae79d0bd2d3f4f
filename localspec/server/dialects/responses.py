"""/v1/responses, without stored state: each request brings its whole history."""

from collections.abc import Iterator

from msgspec import Struct, field

from localspec.chat.conversation import Message, ToolCall
from localspec.chat.request import ChatRequest
from localspec.server.dialects.openai import Mode, Speaker, read_format, read_tools, role_of
from localspec.server.dialects.options import Body
from localspec.server.dialects.parsing import (
    Count,
    Effort,
    Json,
    convert,
    read_arguments,
    reasoning_level,
    text_of,
)
from localspec.server.dialects.response_writer import ResponseWriter
from localspec.server.dialects.writer import Writer
from localspec.server.failures import invalid, unsupported

_ECHOED = ("tools", "tool_choice", "parallel_tool_calls", "instructions", "max_output_tokens")


class _Said(Struct):
    role: Speaker
    content: str | list[Json]


class _Thought(Struct):
    content: list[Json] | None = None


class _Call(Struct):
    name: str
    call_id: str
    arguments: str
    namespace: str | None = None


class _Namespace(Struct):
    name: str
    tools: list[Json]


class _Result(Struct):
    call_id: str
    output: str | list[Json]


class _Reasoning(Struct):
    effort: Effort | None = None


class _Text(Struct):
    format: Json | None = None
    verbosity: str | None = None


class ResponseBody(Body, kw_only=True):
    input: str | list[Json]
    instructions: str = ""
    max_output_tokens: Count | None = None
    tools: list[Json] = field(default_factory=list)
    tool_choice: Mode | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    text: _Text = field(default_factory=_Text)
    include: list[str] = field(default_factory=list)
    prompt: object = None

    def to_request(self) -> ChatRequest:
        if self.prompt is not None:
            raise unsupported("prompt", "Send its text as `instructions`.")
        if self.text.verbosity not in (None, "medium"):
            raise unsupported("text.verbosity")
        if any("logprobs" in each for each in self.include):
            raise unsupported("include", what="logprobs in `include`")
        items = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        if not items:
            raise invalid("`input` is empty.", "input")
        messages = [_message(item, f"input[{index}]") for index, item in enumerate(items)]
        tools = [tool for _, _, tool in self._flat_tools()]
        return ChatRequest(
            messages=[*[Message("system", self.instructions)] * bool(self.instructions), *messages],
            max_tokens=self.max_output_tokens,
            reasoning=reasoning_level(self.reasoning.effort),
            schema=read_format(self.text.format, "text.format"),
            **read_tools(tools, self.tool_choice, self.parallel_tool_calls),
            **self.common(),
        )

    def writer(self, model: str, prompt_tokens: int) -> Writer:
        inside = {
            tool["name"]: {"namespace": namespace, "name": name}
            for namespace, name, tool in self._flat_tools()
            if namespace
        }
        return ResponseWriter(model, {name: getattr(self, name) for name in _ECHOED}, inside)

    def _flat_tools(self) -> Iterator[tuple[str | None, object, Json]]:
        for index, tool in enumerate(self.tools):
            if tool.get("type") != "namespace":
                yield None, None, tool
                continue
            group = convert(tool, _Namespace, f"tools[{index}]")
            for member in group.tools:
                name = member.get("name")
                yield group.name, name, member | {"name": _qualified(group.name, name)}


def _qualified(namespace: str | None, name: object) -> str:
    return f"{namespace}__{name}" if namespace else str(name)


def _message(item: Json, place: str) -> Message:
    """The assistant's items in a row become one message later."""
    match kind := item.get("type", "message"):
        case "message":
            said = convert(item, _Said, place)
            return Message(role_of(said.role), text_of(said.content, f"{place}.content"))
        case "reasoning":
            thought = convert(item, _Thought, place)
            return Message("assistant", "", text_of(thought.content, f"{place}.content"))
        case "function_call":
            call = convert(item, _Call, place)
            arguments = read_arguments(call.arguments, f"{place}.arguments")
            name = _qualified(call.namespace, call.name)
            return Message("assistant", "", calls=(ToolCall(name, arguments, call.call_id),))
        case "function_call_output":
            result = convert(item, _Result, place)
            output = text_of(result.output, f"{place}.output")
            return Message("tool", output, call_id=result.call_id)
    fix = "Send messages, reasoning, function calls and their outputs, in full."
    raise unsupported(place, fix, what=f"the `{kind}` item at `{place}`")
