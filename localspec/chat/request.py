"""What a client asks for, whichever API it came through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from localspec.chat.conversation import Message
from localspec.chat.tools.base import Schema, Tool


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """What is None or left out is the server's to choose."""

    messages: Sequence[Message] = ()
    """If the last is the assistant's, the reply goes on from it."""
    prompt: str | Sequence[int] | None = None
    """If there is a raw prompt, the messages and the chat template are not used."""
    tools: Sequence[Tool] = ()
    may_call: bool = True
    must_call: bool = False
    only_tools: Sequence[str] = ()
    parallel_calls: bool = True
    schema: Schema | None = None
    reasoning: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    bias: Mapping[int, float] = field(default_factory=dict)
    ignore_eos: bool = False
    prediction: str = ""
    reuse_cache: bool = True
    cache_salt: str = ""

    @property
    def callable_tools(self) -> list[Tool]:
        named = [tool for tool in self.tools if not self.only_tools or tool.name in self.only_tools]
        return named if self.may_call else []
