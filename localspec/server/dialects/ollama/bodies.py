"""Ollama's /api/chat, /api/generate, /api/show, and /api/embed with its forerunner."""

import math
import re
from collections.abc import Sequence
from typing import Literal

from msgspec import field

from localspec.llm.embedding import EmbeddingModel, Texts, Vector
from localspec.messages.conversation import Message
from localspec.pipeline.infill import Infill
from localspec.pipeline.request import ChatRequest
from localspec.server.dialects.content import message_of
from localspec.server.dialects.embeddings import EmbeddingBody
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
from localspec.server.failures import invalid

# These are about loading, which the planner sees to, or belong to a sampler that is off.
_PASSED_OVER = {
    *("num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "numa", "low_vram", "f16_kv"),
    *("use_mmap", "use_mlock", "penalize_newline", "mirostat_tau", "mirostat_eta", "shift"),
    "num_ctx",
}
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_NUMBER, _UNIT = r"[0-9]{1,20}(?:\.[0-9]{1,20})?", "|".join(filter(None, _UNITS))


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

    def to_request(self, server: ServerState) -> ChatRequest:
        return ChatRequest(
            messages=[each.read() for each in self.messages],
            **read_tools(self.tools, "auto", True, server.notice),
            **self.common(),
        )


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

    def to_request(self, server: ServerState) -> ChatRequest:
        if self.suffix and not self.images:
            return ChatRequest(
                infill=Infill(prefix=self.prompt, suffix=self.suffix), **self.common()
            )
        if self.raw and not self.images:
            return ChatRequest(prompt=self.prompt, **self.common())
        messages = [Message("system", self.system)] if self.system else []
        messages.append(message_of("user", [*_images(self.images), self.prompt]))
        return ChatRequest(messages=messages, earlier_tokens=self.context, **self.common())


class OllamaEmbedBody(EmbeddingBody, kw_only=True):
    input: str | list[object] = ""
    truncate: bool = True
    keep_alive: float | str | None = None
    options: object = None

    @property
    def keep_seconds(self) -> float | None:
        return seconds_to_keep(self.keep_alive)

    def texts(self, model: EmbeddingModel) -> Texts:
        """Without any input, the model is only loaded."""
        return super().texts(model) if self.input else []

    def answer(self, model: str, vectors: Sequence[Vector], tokens: int) -> Json:
        embeddings = [*map(self._written, vectors)]
        return {"model": model, "embeddings": embeddings, "prompt_eval_count": tokens}


class OllamaEmbeddingsBody(OllamaEmbedBody, kw_only=True):
    @classmethod
    def flattened(cls, given: Json) -> Json:
        return {"input" if name == "prompt" else name: value for name, value in given.items()}

    def answer(self, model: str, vectors: Sequence[Vector], tokens: int) -> Json:
        return {"embedding": self._written(vectors[0]) if vectors else []}


def seconds_to_keep(keep_alive: float | str | None) -> float | None:
    """Read a number of seconds, or a duration such as "1h30m". A negative one means for ever."""
    if keep_alive is None or keep_alive == "":
        return None
    if isinstance(keep_alive, str):
        if not re.fullmatch(rf"-?({_NUMBER}|({_NUMBER}({_UNIT})){{1,8}})", keep_alive):
            raise invalid('`keep_alive` is neither seconds nor a time such as "5m".', "keep_alive")
        terms = re.findall(rf"({_NUMBER})({_UNIT}|)", keep_alive)
        sign = -1 if keep_alive.startswith("-") else 1
        keep_alive = sign * sum(float(number) * _UNITS[unit] for number, unit in terms)
    return math.inf if keep_alive < 0 else keep_alive


def _images(images: list[object] | None) -> list[Json]:
    return [{"type": "image", "image_url": data} for data in images or ()]
