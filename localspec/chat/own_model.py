"""A chat's model, loaded in the chat's own process."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from localspec.chat.model import ChatModel
from localspec.engine.events import Cancelled, Events
from localspec.engine.spec_decode.drafter import GAP
from localspec.errors import LocalspecError
from localspec.llm.chat_caches import restore_caches, save_caches
from localspec.llm.learner import Learner
from localspec.llm.llm import LLM
from localspec.llm.options import ModelOptions
from localspec.llm.remote.wire import ModelFacts
from localspec.models.library.known_paths import remember_path
from localspec.models.names import resolve
from localspec.models.resolve import open_if_here
from localspec.pipeline.request import ChatRequest
from localspec.reporting import Reporter
from localspec.store import last_pair


class OwnModel(ChatModel):
    def __init__(
        self,
        llm: LLM,
        reporter: Reporter,
        find_served: Callable[[str, ModelOptions], ChatModel | None] = lambda *_: None,
    ) -> None:
        self._llm, self._reporter, self._find_served = llm, reporter, find_served

    @property
    def facts(self) -> ModelFacts:
        return ModelFacts.of(self._llm)

    @property
    def pair(self) -> tuple[str, list[str]]:
        return self._llm.pair.target.reference, self._llm.pair.drafters.request.values

    @property
    def calibration_seconds(self) -> float:
        return self._llm.pair.calibration.profiling_seconds

    @property
    def learner(self) -> Learner | None:
        return self._llm.learner

    def generate(self, request: ChatRequest, cancelled: Cancelled) -> Events:
        return self._llm.generate(request, cancelled)

    def prompt(self, request: ChatRequest) -> list[int]:
        return self._llm.processor.prompt(request).tokens

    def count_tokens(self, text: str) -> int:
        return len(self._llm.vocabulary.tokenize(text, parse_control=False))

    def check_reasoning(self, level: str | None) -> None:
        self._llm.check_reasoning(level)

    def remember(self) -> None:
        last_pair.remember(*self.pair)
        remember_path(self._llm.pair.target)

    def another(self, model: str) -> ChatModel:
        open_if_here(named := resolve(model))  # A mistake is found while the old model is loaded.
        options = replace(self._llm.options, drafts=self._llm.pair.drafters.request)
        if served := self._find_served(model, options.for_another_model()):
            self._llm.close()
            return served
        self._llm.reload(named)
        return self

    def with_context(self, tokens: int) -> ChatModel:
        self._llm.reload(ctx=tokens)
        return self

    def with_drafts(self, values: Sequence[str], length: int | None) -> ChatModel:
        if length is not None and length > (most := self._llm.pair.max_draft_tokens):
            cause = f"This chat can verify up to {most} draft tokens a step."
            raise LocalspecError(cause, "For more, start it with --draft-tokens.")
        self._llm.switch_drafts(values, length)
        return self

    def with_images(self) -> ChatModel:
        self._llm.require_images()
        return self

    def recall(self, answers: Callable[[], Sequence[str]]) -> None:
        pair, history = self._llm.pair, self._llm.pair.lookup_texts.history
        if (self.learner or not len(history)) and pair.engine.on_reply:
            tokenize = partial(pair.vocabulary.tokenize, parse_control=False)
            history.add((), [it for text in answers()[::-1] for it in (GAP, *tokenize(text))])

    def save_cache(self, folder: Path, request: ChatRequest, reporter: Reporter) -> None:
        if self._llm.is_loaded:
            with suppress(LocalspecError):
                save_caches(self._llm.pair, folder, self.prompt(request), reporter)

    def restore_cache(self, folder: Path, request: ChatRequest) -> None:
        pair = self._llm.pair
        with suppress(LocalspecError):
            if restore_caches(pair, folder, self.prompt(request), self._reporter):
                tokens = len(pair.slots[0].tokens)
                self._reporter.notice(f"Restored the cache of {tokens:,} tokens.")
