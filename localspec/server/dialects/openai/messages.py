"""A message in OpenAI's form, which Ollama's API and the Python API take too."""

from dataclasses import replace

from msgspec import Struct, field

from localspec.messages.conversation import Message, ToolCall
from localspec.server.dialects.content import call_of, message_of, text_of
from localspec.server.dialects.openai.common import Speaker, custom_call, role_of


class _CalledFunction(Struct):
    name: str | None = None
    arguments: object = None
    input: str = ""


class Call(Struct):
    function: _CalledFunction = field(default_factory=_CalledFunction)
    custom: _CalledFunction | None = None
    id: str | int | None = None

    def read(self) -> ToolCall:
        id_ = "" if self.id is None else str(self.id)
        if self.custom and self.custom.name:
            return custom_call(self.custom.name, self.custom.input, id_)
        return call_of(self.function.name, self.function.arguments, id_)


class ChatMessage(Struct):
    role: Speaker
    content: object = None
    refusal: str | None = None
    reasoning_content: object = None
    reasoning: object = None
    tool_calls: list[Call] | None = None
    function_call: _CalledFunction | None = None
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
