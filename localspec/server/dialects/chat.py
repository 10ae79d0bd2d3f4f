"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct, field

from localspec.chat.conversation import Message, ToolCall
from localspec.chat.request import ChatRequest
from localspec.engine.events import Piece
from localspec.server.dialects.completions import CompletionOptions, CompletionWriter
from localspec.server.dialects.openai import Mode, Speaker, read_tools, role_of
from localspec.server.dialects.parsing import Effort, Json, read_arguments, reasoning_level, text_of
from localspec.server.dialects.writer import Answer, Writer, arguments_text, event, new_id


class _Function(Struct):
    name: str
    arguments: str | Json = ""


class _Call(Struct):
    function: _Function
    id: str = ""


class _Message(Struct):
    role: Speaker
    content: str | list[Json] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def read(self, place: str) -> Message:
        calls = tuple(
            ToolCall(
                call.function.name,
                read_arguments(call.function.arguments, f"{place}.tool_calls[{index}].arguments"),
                call.id,
            )
            for index, call in enumerate(self.tool_calls or ())
        )
        text, reasoning = text_of(self.content, f"{place}.content"), self.reasoning_content
        reasoning = reasoning or self.reasoning or ""
        return Message(role_of(self.role), text, reasoning, calls, self.tool_call_id or "")


class ChatBody(CompletionOptions, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    tools: list[Json] = field(default_factory=list)
    tool_choice: Mode | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None

    def to_request(self) -> ChatRequest:
        return ChatRequest(
            messages=[each.read(f"messages[{index}]") for index, each in enumerate(self.messages)],
            reasoning=reasoning_level(self.reasoning_effort),
            **read_tools(self.tools, self.tool_choice, self.parallel_tool_calls),
            **self.common(),
        )

    def writer(self, model: str, prompt_tokens: int) -> Writer:
        return _ChatWriter(model, self)


class _ChatWriter(CompletionWriter):
    id_prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def opening(self) -> Iterator[str]:
        yield self._delta(role="assistant", content="")

    def piece(self, piece: Piece) -> Iterator[str]:
        yield self._delta(**{"reasoning_content" if piece.reasoning else "content": piece.text})

    def closing(self, answer: Answer) -> Iterator[str]:
        for index, call in enumerate(answer.calls):
            yield self._delta(tool_calls=[{"index": index, **_call_record(call)}])
        yield from super().closing(answer)

    def _said(self, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": answer.text}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.calls:
            message["content"] = answer.text or None
            message["tool_calls"] = [_call_record(call) for call in answer.calls]
        return {"message": message}

    def _nothing(self) -> Json:
        return {"delta": {}}

    def _delta(self, **fields: object) -> str:
        return event(self._record({"delta": fields}))


def _call_record(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": arguments_text(call)}
    return {"id": new_id("call_"), "type": "function", "function": function}
