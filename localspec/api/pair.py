"""Loading a pair and asking it, with the command line's limits on every argument."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from localspec.api.reply import Reply
from localspec.config import LoadConfig
from localspec.drafters.request import AUTO, DraftRequest
from localspec.engine.request import Request
from localspec.errors import LocalspecError
from localspec.messages.conversation import Message
from localspec.models.sampling import sampling_for
from localspec.pipeline.efforts import ReasoningLevel
from localspec.reporting import Reporter
from localspec.runtime.layout import MAX_DRAFT_TOKENS
from localspec.setup.first_use import set_up_if_missing

if TYPE_CHECKING:  # These load llama.cpp, which `load` may have to install first.
    from localspec.llm.pair import Pair

_Name = str | os.PathLike[str]
_Share = Annotated[float, Meta(ge=0, le=1)]
T = TypeVar("T")


def load(
    model: _Name,
    *,
    draft: _Name | Sequence[_Name] = AUTO,
    draft_tokens: int | None = None,
    ctx: int | None = None,
    kv_type: str | None = None,
    gpu_layers: int | None = None,
    threads: int | None = None,
    yes: bool = False,
) -> "LoadedPair":
    """Fetch, plan and load a model and its drafters, as `localspec chat` does with these flags."""
    drafts: Sequence[_Name] = [draft] if isinstance(draft, str | os.PathLike) else draft
    length = checked(DraftingArguments, draft_tokens=draft_tokens).draft_tokens
    request = DraftRequest.parse([os.fspath(each) for each in drafts], length)
    with naming_the_argument():
        config = LoadConfig().with_flags(
            ctx=ctx, kv_type=kv_type, gpu_layers=gpu_layers, threads=threads, images="off"
        )
    reporter = _LogReporter(assume_yes=yes)
    set_up_if_missing(reporter)
    from localspec.llm.pair import Pair

    return LoadedPair(Pair.load(os.fspath(model), request, config, reporter), reporter)


class LoadedPair:
    """Use it from one thread at a time. Close it, or use it as a context manager."""

    def __init__(self, pair: "Pair", reporter: Reporter) -> None:
        from localspec.pipeline.processor import RequestProcessor
        from localspec.pipeline.prompt import open_prompts

        with ExitStack() as resources:
            self._pair = resources.enter_context(pair)
            prompts, stop = open_prompts(pair.target, pair.vocabulary, None, None, reporter)
            self._resources = resources.pop_all()
        self.name, self.context = pair.target.name, pair.config.ctx
        self.drafters = pair.drafter_names
        self._processor = RequestProcessor(
            prompts,
            pair.vocabulary,
            self.context,
            Request(sampling=sampling_for(pair.target, {}), stop=stop),
            finds_boundaries=pair.slots[0].needs_checkpoints,
            system=pair.target.preset.system,
        )
        self._reply: Reply | None = None
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stream(
        self,
        prompt: str | Sequence[Mapping[str, str]],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        reasoning: str | None = None,
    ) -> Reply:
        """Answer a question, or a list of messages. An unfinished earlier reply is stopped."""
        from localspec.pipeline.request import ChatRequest

        if self._is_closed:
            raise LocalspecError(f"{self.name} is closed.", "Load it again.")
        sampling = checked(
            SamplingArguments,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            seed=seed,
        )
        asked = checked(
            ChatArguments,
            prompt=[{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt,
            max_tokens=max_tokens,
            stop=[stop] if isinstance(stop, str) else stop,
            reasoning=reasoning,
        )
        chat_request = ChatRequest(
            messages=[Message(each.role, each.content) for each in asked.prompt],
            sampling=msgspec.to_builtins(sampling),
            max_tokens=asked.max_tokens,
            stop=asked.stop,
            reasoning=asked.reasoning,
        )
        prepared = self._processor.prepare(chat_request)
        self._stop_reply()
        self._reply = Reply(self._pair, prepared)
        return self._reply

    def close(self) -> None:
        self._stop_reply()
        self._is_closed = True
        self._resources.close()

    def _stop_reply(self) -> None:
        if self._reply:
            self._reply.stop()


class _LogReporter(Reporter):
    def notice(self, message: str, *, command: str | None = None) -> None:
        logging.getLogger("localspec").info("%s", f"{message} {command}" if command else message)

    def confirm(self, action: str) -> None:
        if not self.assume_yes:
            raise LocalspecError(f"localspec would {action}.", "Pass yes=True to agree.")


class DraftingArguments(Struct):
    draft_tokens: Annotated[int, Meta(ge=0, le=MAX_DRAFT_TOKENS)] | None


class SamplingArguments(Struct, omit_defaults=True):
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: Annotated[int, Meta(ge=0)] | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    seed: int | None = None


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str


class ChatArguments(Struct):
    prompt: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)] | None
    stop: list[str]
    reasoning: ReasoningLevel | None


def checked(kind: type[T], **arguments: Any) -> T:
    with naming_the_argument():
        return msgspec.convert(arguments, kind)


@contextmanager
def naming_the_argument() -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        raise LocalspecError(f"`{place} is wrong: {problem}.", "See docs/python.md.") from None
