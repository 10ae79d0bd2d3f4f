"""Ollama's /api/chat, /api/generate and /api/show."""

from typing import Literal

from msgspec import field

from localspec.messages.conversation import Message
from localspec.pipeline.infill import Infill
from localspec.pipeline.processor import PreparedRequest
from localspec.pipeline.request import ChatRequest
from localspec.runtime.batches.image_tokens import is_text
from localspec.server.dialects.content import message_of
from localspec.server.dialects.ollama.keep_alive import seconds_to_keep
from localspec.server.dialects.ollama.writer import ChatWriter, GenerateWriter, line_head
from localspec.server.dialects.openai.common import read_tools
from localspec.server.dialects.openai.messages import ChatMessage
from localspec.server.dialects.options import Body, ReplyBody, ServerState
from localspec.server.dialects.parsing import (
    Effort,
    Json,
    Likeliest,
    convert,
    read_stops,
    reasoning_level,
)
from localspec.server.dialects.writer import Writer

# These are about loading, which the planner sees to, or belong to a sampler that is off.
_PASSED_OVER = {
    *("num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "numa", "low_vram", "f16_kv"),
    *("use_mmap", "use_mlock", "penalize_newline", "mirostat_tau", "mirostat_eta", "shift"),
    "num_ctx",
}


class ShowBody(Body, kw_only=True):
    @classmethod
    def flattened(cls, given: Json) -> Json:
        """`name` is the older spelling."""
        return {"model": given.get("model") or given.get("name")}


class OllamaBody(ReplyBody, kw_only=True):
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | Effort | None = None
    keep_alive: float | str | None = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    num_predict: int = -1
    stop: str | list[str] = field(default_factory=list)

    @classmethod
    def flattened(cls, given: Json) -> Json:
        merged = convert(given.get("options") or {}, Json, "options") | given
        return {name: merged[name] for name in merged.keys() - _PASSED_OVER - {"options"}}

    @property
    def keep_seconds(self) -> float | None:
        return seconds_to_keep(self.keep_alive)

    @property
    def is_empty(self) -> bool:
        """Such a request only loads its model, or unloads it."""
        raise NotImplementedError

    def without_reply(self, model: str, reason: str) -> Json:
        raise NotImplementedError

    def settings(self) -> Json:
        if isinstance(self.think, bool):
            level: str | None = "on" if self.think else "off"
        else:
            level = reasoning_level(self.think)
        limit = self.num_predict if self.num_predict > 0 else None
        return {
            "max_tokens": limit,
            "stop": read_stops(self.stop, "options.stop"),
            "reasoning": level,
        }

    def common(self) -> Json:
        return super().common() | {
            "may_forget": self.truncate,
            "schema": {"type": "object"} if self.format == "json" else self.format or None,
            "is_strict": False,  # This API has no way to ask for less.
            "logprobs": self.top_logprobs if self.logprobs else None,
        }


class _OllamaMessage(ChatMessage):
    thinking: str | None = None
    images: list[object] | None = None
    tool_name: str | None = None

    def read(self) -> Message:
        self.content = [*_images(self.images), self.content]
        self.reasoning, self.name = self.thinking, self.tool_name
        return super().read()


class OllamaChatBody(OllamaBody, kw_only=True):
    messages: list[_OllamaMessage] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def without_reply(self, model: str, reason: str) -> Json:
        message = {"role": "assistant", "content": ""}
        return line_head(model) | {"message": message, "done": True, "done_reason": reason}

    def to_request(self, server: ServerState) -> ChatRequest:
        return ChatRequest(
            messages=[each.read() for each in self.messages],
            **read_tools(self.tools, "auto", True, server.notice),
            **self.common(),
        )

    def writer(self, server: ServerState, prepared: PreparedRequest) -> Writer:
        return ChatWriter(server)


class OllamaGenerateBody(OllamaBody, kw_only=True):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: list[object] = field(default_factory=list)
    context: list[int] = field(default_factory=list)
    raw: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def without_reply(self, model: str, reason: str) -> Json:
        return line_head(model) | {"response": "", "done": True, "done_reason": reason}

    def to_request(self, server: ServerState) -> ChatRequest:
        if self.suffix and not self.images:
            return ChatRequest(
                infill=Infill(prefix=self.prompt, suffix=self.suffix), **self.common()
            )
        if self.raw and not self.images:
            return ChatRequest(prompt=self.prompt, **self.common())
        messages = [Message("system", self.system)] * bool(self.system)
        messages.append(message_of("user", [*_images(self.images), self.prompt]))
        return ChatRequest(messages=messages, earlier_tokens=self.context, **self.common())

    def writer(self, server: ServerState, prepared: PreparedRequest) -> Writer:
        return GenerateWriter(
            server, None if self.raw or self.suffix else [*filter(is_text, prepared.prompt)]
        )


def _images(images: list[object] | None) -> list[Json]:
    return [{"type": "image", "image_url": data} for data in images or ()]
