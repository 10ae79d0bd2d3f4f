"""Loading a model with its drafters, and asking it."""

import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct

from localspec.api.arguments import (
    LogReporter,
    Name,
    load_config,
    naming_the_argument,
    with_keywords_of,
)
from localspec.api.reply import Reply
from localspec.config import LoadConfig
from localspec.drafters.request import AUTO, DraftRequest
from localspec.errors import ClosedError, LocalspecError, reading
from localspec.llm.options import ModelOptions
from localspec.messages.conversation import Message
from localspec.messages.images import Image
from localspec.pipeline.request import ChatRequest, TemplateFile
from localspec.runtime.layout import MAX_DRAFT_TOKENS
from localspec.sampling import ReplySettings, checked
from localspec.server.dialects.openai.common import Mode, read_tools
from localspec.server.dialects.openai.messages import ChatMessage
from localspec.server.dialects.parsing import Json, read_bias
from localspec.setup.first_use import set_up_if_missing

if TYPE_CHECKING:  # It loads llama.cpp, which `load` may have to install first.
    from localspec.llm.llm import LLM


class _Drafting(Struct):
    draft_tokens: Annotated[int, Meta(ge=0, le=MAX_DRAFT_TOKENS)] | None


class _Question(Struct):
    prompt: Annotated[list[ChatMessage], Meta(min_length=1)]
    tools: list[Json]
    tool_choice: Mode | Json
    schema: Json | None
    logit_bias: dict[int, float]


@with_keywords_of(LoadConfig)
def load(
    model: Name,
    *,
    draft: Name | Sequence[Name] = AUTO,
    draft_tokens: int | None = None,
    chat_template: Name | None = None,
    lookup_corpus: Name | Sequence[Name] = (),
    yes: bool = False,
    **flags: Any,
) -> "LoadedPair":
    """Fetch, plan and load a model and its drafters, as `localspec chat` does with these flags."""
    reporter = LogReporter(assume_yes=yes)
    with naming_the_argument():
        msgspec.convert({"draft_tokens": draft_tokens}, _Drafting)
    options = ModelOptions(
        config=load_config(flags),
        drafts=DraftRequest.parse(_names(draft), draft_tokens),
        template=TemplateFile.read(os.fspath(chat_template)) if chat_template else None,
    )
    set_up_if_missing(reporter)
    from localspec.llm.llm import LLM
    from localspec.llm.lookup_texts import read_corpus

    options = replace(options, corpus=read_corpus(_names(lookup_corpus), reporter))
    return LoadedPair(LLM.of(os.fspath(model), options, reporter))


class LoadedPair:
    """Close it, or use it as a context manager."""

    def __init__(self, llm: "LLM") -> None:
        self._llm, self._replies = llm, list[Reply]()
        self._lock, self._thread = threading.RLock(), ThreadPoolExecutor(1, "localspec")
        self.name, _, self.context, self.drafters, _ = llm.model

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @with_keywords_of(ReplySettings)
    def stream(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        images: Name | bytes | Sequence[Name | bytes] = (),
        tools: Sequence[Mapping[str, Any]] = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        schema: Mapping[str, Any] | None = None,
        logit_bias: Mapping[int, float] | None = None,
        **settings: Any,
    ) -> Reply:
        """Answer a question, or a list of messages in OpenAI's form."""
        if not self._llm.is_loaded:
            raise ClosedError
        prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        given = {"prompt": prompt, "tools": tools, "tool_choice": tool_choice, "schema": schema}
        with naming_the_argument():
            asked = msgspec.convert(given | {"logit_bias": logit_bias or {}}, _Question)
            request = ChatRequest(
                messages=_with_images([each.read() for each in asked.prompt], images),
                schema=asked.schema,
                bias=read_bias({str(token): it for token, it in asked.logit_bias.items()}),
                settings=checked({name: it for name, it in settings.items() if it != ()}),
                **read_tools(asked.tools, asked.tool_choice, True, LogReporter().notice),
            )
        if any(each.images for each in request.messages) and not self._llm.pair.projector:
            self._stop_replies(keeping=0)
            with self._lock:
                self._llm.require_images()
            _, _, self.context, self.drafters, _ = self._llm.model
        reply = Reply(self._llm, request, self._lock, self._thread)
        self._stop_replies(keeping=self._llm.load.slots - 1)
        self._replies.append(reply)
        return reply

    def close(self) -> None:
        with self._lock:
            for reply in self._replies:
                reply.stop()
            self._llm.close()
        self._thread.shutdown(wait=False)

    def _stop_replies(self, keeping: int) -> None:
        """Those that `async for` is reading go on, and a later one waits for their slots."""
        self._replies = [reply for reply in self._replies if reply.finish_reason is None]
        unread = [reply for reply in self._replies if not reply._is_awaited]
        for reply in unread[: max(0, len(unread) - keeping)]:
            reply.stop()


def _names(given: Name | Sequence[Name]) -> list[str]:
    return [os.fspath(it) for it in ([given] if isinstance(given, str | os.PathLike) else given)]


def _with_images(
    messages: list[Message], given: Name | bytes | Sequence[Name | bytes]
) -> list[Message]:
    """They go with the user's last message."""
    images = tuple(map(_image, [given] if isinstance(given, str | os.PathLike | bytes) else given))
    if not images:
        return messages
    if not (asking := [at for at, each in enumerate(messages) if each.role == "user"]):
        raise LocalspecError("`images` go with a message of the user's.", "Add one.")
    last, marks = messages[asking[-1]], "".join(image.mark for image in images)
    messages[asking[-1]] = replace(last, content=marks + last.content, images=images + last.images)
    return messages


def _image(given: Name | bytes) -> Image:
    if isinstance(given, bytes):
        return Image.read(given, "An image")
    with reading(path := Path(given)):
        return Image.read_file(path, path.name)
