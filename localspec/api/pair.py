"""Loading a pair, and asking it."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Self

import msgspec

from localspec.api.arguments import AskingArguments, LoadingArguments, SamplingArguments, checked
from localspec.api.reply import Reply
from localspec.chat.ask import Ask
from localspec.chat.conversation import Message
from localspec.chat.exchange import Interpreter
from localspec.chat.prompt import open_prompts
from localspec.engine.pair import Pair
from localspec.engine.request import Request, Sampling
from localspec.errors import LocalspecError
from localspec.plan.drafting import AUTO
from localspec.plan.launch import prepare
from localspec.plan.settings import Wish
from localspec.reporting import Reporter

_Name = str | os.PathLike[str]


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
    flags = checked(
        LoadingArguments,
        draft_tokens=draft_tokens,
        ctx=ctx,
        kv_type=kv_type,
        gpu_layers=gpu_layers,
        threads=threads,
    )
    wish = Wish(
        drafts=tuple(os.fspath(each) for each in drafts),
        draft_tokens=flags.draft_tokens,
        context=flags.ctx,
        kv_type=flags.kv_type,
        gpu_layers=flags.gpu_layers,
        threads=flags.threads,
    )
    reporter = _LogReporter(assume_yes=yes)
    return LoadedPair(Pair(prepare(os.fspath(model), wish, reporter), reporter), reporter)


class LoadedPair:
    """For one thread at a time. Close it, or use it as a context manager."""

    def __init__(self, pair: Pair, reporter: Reporter) -> None:
        with ExitStack() as resources:
            self._pair = resources.enter_context(pair)
            prompts, stop = open_prompts(pair.target, pair.vocabulary, None, None, reporter)
            self._resources = resources.pop_all()
        self.name, self.context = pair.target.name, pair.settings.context
        self.drafters = pair.drafter_names
        self._interpreter = Interpreter(prompts, pair.vocabulary, self.context, Request(stop=stop))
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
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        min_p: float = Sampling.min_p,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        reasoning: str | None = None,
    ) -> Reply:
        """Answer a question, or a list of messages. An unfinished earlier reply is stopped."""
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
            AskingArguments,
            prompt=[{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt,
            max_tokens=max_tokens,
            stop=[stop] if isinstance(stop, str) else stop,
            reasoning=reasoning,
        )
        ask = Ask(
            messages=[Message(each.role, each.content) for each in asked.prompt],
            sampling=msgspec.structs.asdict(sampling),
            max_tokens=asked.max_tokens,
            stop=asked.stop,
            reasoning=asked.reasoning,
        )
        exchange = self._interpreter.prepare(ask)
        self._stop_reply()
        self._reply = Reply(self._pair, exchange)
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
