"""A chat's model, loaded in a server."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from localspec.chat.model import ChatModel
from localspec.drafters.request import DraftRequest
from localspec.engine.events import (
    Cancelled,
    Events,
    Finished,
    Queued,
    RequestEvent,
    Started,
    Statistics,
    Step,
)
from localspec.errors import LocalspecError
from localspec.llm.options import ModelOptions
from localspec.llm.remote import wire
from localspec.llm.remote.connection import Connection, ServerGoneError
from localspec.llm.remote.wire import ModelFacts, ModelOffer, SentMessage
from localspec.models.names import resolve
from localspec.pipeline.request import ChatRequest
from localspec.reporting import Reporter
from localspec.store import last_pair
from localspec.store.home import user_path
from localspec.store.servers import RunningServer, running_servers


class ServerLink(NamedTuple):
    connection: Connection
    record: RunningServer | None = None
    """A server of this user's has one, and one that --host names has none."""
    keep_alive: str | None = None


class _Tokens(msgspec.Struct):
    tokens: list[int]


class ModelOnServer(ChatModel):
    def __init__(
        self,
        link: ServerLink,
        name: str,
        reference: str | None,
        options: ModelOptions,
        reporter: Reporter,
        reopen: Callable[[str, ModelOptions], ChatModel],
    ) -> None:
        """The server loads the model of that `name` if need be. `reference` is its name here."""
        self._link, self._name, self._options = link, name, options
        self._reporter, self._reopen = reporter, reopen
        self.server, self.offer = link.connection.url, self._ask_for_model()
        self._name, self._reference = self.offer.name, reference or self.offer.name

    @property
    def facts(self) -> ModelFacts:
        if self._options.config.images == "off":
            return msgspec.structs.replace(self.offer.facts, reads_images=False)
        return self.offer.facts

    @property
    def pair(self) -> tuple[str, list[str]]:
        return self._reference, self._drafts().values

    def generate(self, request: ChatRequest, cancelled: Cancelled) -> Events:
        """A refusal is raised here, before any event. A lost server fails only the reply."""
        body = self._body(request) | {"keep_alive": self._link.keep_alive}
        records = self._link.connection.stream(wire.REPLY_ROUTE, body, wire.read_event, cancelled)
        try:
            started = next(filter(None, records), None)
        except ServerGoneError as error:
            return _lost(error)
        return _events(started if isinstance(started, Started) else _unstarted(), records)

    def prompt(self, request: ChatRequest) -> list[int]:
        return self._tokens(wire.PROMPT_ROUTE, self._body(request))

    def count_tokens(self, text: str) -> int:
        body = {"model": self._name, "content": text, "parse_special": False}
        return len(self._tokens("/tokenize", body))

    def check_reasoning(self, level: str | None) -> None:
        if level and (warning := self._ask_for_model(level).reasoning_warning):
            self._reporter.notice(warning)

    def remember(self) -> None:
        if self._link.record:
            last_pair.remember(*self.pair)

    def another(self, model: str) -> ChatModel:
        return self._reopen(model, self._options.for_another_model())

    def with_context(self, tokens: int) -> ChatModel:
        return self._with(config=self._options.config.with_flags(ctx=tokens))

    def with_drafts(self, values: Sequence[str], length: int | None) -> ChatModel:
        return self._with(drafts=DraftRequest.parse(values or self.pair[1], length))

    def with_images(self) -> ChatModel:
        if self.facts.reads_images:
            return self
        if self._options.config.images == "off":
            raise LocalspecError("--images off leaves no way to read one.", "Start without it.")
        return self._with(config=self._options.config.with_flags(images="on"))

    def still_there(self) -> ChatModel:
        """Another program may have taken the port of a server that has ended."""
        if self._link.record is None or self._link.record in running_servers():
            return self
        self._reporter.notice(f"The server at {self.server} has stopped.")
        return self._with()

    def _with(self, **changes: Any) -> ChatModel:
        return self._reopen(self._reference, replace(self._options, **changes))

    def _drafts(self) -> DraftRequest:
        drafts = self._options.drafts
        if not self._link.record:
            return drafts
        return replace(drafts, references=tuple(resolve(it).reference for it in drafts.references))

    def _ask_for_model(self, reasoning: str | None = None) -> ModelOffer:
        config, template = self._options.config, self._options.template
        load = {name: getattr(config, name) for name in sorted(config.given - {"fit"})}
        if config.mmproj:
            load["mmproj"] = str(user_path(config.mmproj))
        body = {
            "model": self._name,
            "load": load,
            "drafts": self._drafts().values,
            "draft_tokens": self._options.drafts.length,
            "template_source": template.source if template else None,
            "reasoning": reasoning,
        }
        return self._link.connection.ask(wire.MODEL_ROUTE, body, ModelOffer)

    def _tokens(self, route: str, body: object) -> list[int]:
        return self._link.connection.ask(route, body, _Tokens).tokens

    def _body(self, request: ChatRequest) -> dict[str, object]:
        *earlier, newest = request.messages
        if not self.facts.reads_images:
            earlier = [message.without_images() for message in earlier]
        return {
            "model": self._name,
            "messages": [*map(SentMessage.of, (*earlier, newest))],
            "chosen": self.facts.advised | dict(request.settings),
            "schema": request.schema,
            "attempt": request.attempt,
            "may_store": request.may_store,
        }


def _unstarted() -> Started:
    return Started(0, Statistics(), 0)


def _lost(error: ServerGoneError) -> Events:
    """The question joins the conversation, as one whose reply was stopped does."""
    yield _unstarted()
    raise error


def _events(started: Started, records: Generator[RequestEvent | None, None, None]) -> Events:
    """Hanging up stops the reply, so the figures of a stopped reply are added up here."""
    statistics, tokens = started.statistics, list[int]()
    with closing(records):
        yield started
        for event in records:
            if isinstance(event, Step):
                statistics.add(event)
                tokens += event.token_ids
            yield event or Queued()
            if isinstance(event, Finished):
                return
    yield Finished("interrupted", tuple(tokens), (), statistics, started.seed)
