"""OpenAI's /v1/chat/completions."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from msgspec import Meta, Struct, field

from localspec.engine.events import Logprob, Piece
from localspec.messages.conversation import Message, ToolCall
from localspec.pipeline.processor import PreparedRequest
from localspec.pipeline.request import ChatRequest
from localspec.server.dialects.content import call_of, message_of, text_of
from localspec.server.dialects.openai.common import (
    Mode,
    Speaker,
    custom_call,
    custom_input,
    custom_names,
    read_tools,
    role_of,
)
from localspec.server.dialects.openai.completions import CompletionOptions, CompletionWriter
from localspec.server.dialects.options import Host
from localspec.server.dialects.parsing import Effort, Json, Likeliest, reasoning_level
from localspec.server.dialects.writer import Answer, Part, Writer, event, logprob_records, new_id


class _Function(Struct):
    name: str | None = None
    arguments: object = None
    input: str = ""


class Call(Struct):
    function: _Function = field(default_factory=_Function)
    custom: _Function | None = None
    id: str | int | None = None

    def read(self) -> ToolCall:
        id_ = "" if self.id is None else str(self.id)
        if self.custom and self.custom.name:
            return custom_call(self.custom.name, self.custom.input, id_)
        return call_of(self.function.name, self.function.arguments, id_)


class _Message(Struct):
    role: Speaker
    content: object = None
    refusal: str | None = None
    reasoning_content: object = None
    reasoning: object = None
    tool_calls: list[Call] | None = None
    function_call: _Function | None = None
    tool_call_id: str | int | None = None
    name: object = None

    def read(self) -> Message:
        calls = self.tool_calls or ([Call(self.function_call)] if self.function_call else [])
        content = [self.content, self.refusal]
        call_id = "" if self.tool_call_id is None else str(self.tool_call_id)
        return replace(
            message_of(role_of(self.role), content, call_id=call_id),
            reasoning=text_of(self.reasoning_content or self.reasoning),
            calls=tuple(call.read() for call in calls if self.role == "assistant"),
            tool_name=self.name if isinstance(self.name, str) else "",
        )


class ChatBody(CompletionOptions, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    tools: list[Json] = field(default_factory=list)
    tool_choice: Mode | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    logprobs: bool = False
    top_logprobs: Likeliest = 0

    def to_request(self, host: Host) -> ChatRequest:
        return ChatRequest(
            messages=[each.read() for each in self.messages],
            reasoning=reasoning_level(self.reasoning_effort),
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            **read_tools(self.tools, self.tool_choice, self.parallel_tool_calls, host.notice),
            **self.common(),
        )

    def writer(self, host: Host, prepared: PreparedRequest) -> Writer:
        return _ChatWriter(host, self, custom_names(self.tools))


@dataclass
class _Calls:
    """This is how far the calls of one choice have streamed."""

    index: int = 0
    arguments: str = ""


class _ChatWriter(CompletionWriter):
    id_prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, host: Host, options: CompletionOptions, custom: Collection[str]) -> None:
        super().__init__(host, options)
        self._custom, self._calls = custom, [_Calls() for _ in range(options.choices)]

    def opening(self) -> Iterator[str]:
        delta = {"delta": {"role": "assistant", "content": ""}}
        return (event(self._record(self._choice(at, delta))) for at in range(len(self._calls)))

    def _deltas(self, part: Part) -> Iterator[Json]:
        for piece in part.runs:
            if not piece.call:
                yield {"delta": {"reasoning_content" if piece.reasoning else "content": piece.text}}
            elif call := self._call_delta(piece, self._calls[part.choice]):
                yield {"delta": {"tool_calls": [call]}}

    def _call_delta(self, piece: Piece, calls: _Calls) -> Json | None:
        """This API has no deltas for a custom tool's input, so that waits until it is whole."""
        assert piece.call is not None
        (tool, state), index, before = piece.call, calls.index, calls.arguments
        if state != "open":
            calls.index, calls.arguments = index + 1, ""
            is_due = state == "whole" and tool in self._custom
            return {"index": index, **self._call_record(tool, before)} if is_due else None
        calls.arguments += piece.text
        if tool in self._custom:
            return None
        if before:
            return {"index": index, "function": {"arguments": piece.text}}
        return {"index": index, **self._call_record(tool, piece.text)}

    def _said(self, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": answer.text}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.calls:
            message["content"] = answer.text or None
            message["tool_calls"] = [self._call_record(*call) for call in answer.calls]
        return {"message": message}

    def _nothing(self) -> Json:
        return {"delta": {}}

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json:
        return {"content": logprob_records(logprobs, self._vocabulary), "refusal": None}

    def _call_record(self, name: str, arguments: str) -> Json:
        kind, fields = "function", {"arguments": arguments}
        if name in self._custom:
            kind, fields = "custom", {"input": custom_input(arguments)}
        return {"id": new_id("call_"), "type": kind, kind: {"name": name, **fields}}
