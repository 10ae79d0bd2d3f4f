"""What each route does. Whatever may take long runs off the event loop."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import Response

from localspec.llm.embedding import EmbeddingModel, Texts, Vector
from localspec.llm.jobs import Job
from localspec.llm.llm import LLM
from localspec.server.dialects.anthropic.messages import MessageBody
from localspec.server.dialects.anthropic.writer import MessageWriter
from localspec.server.dialects.embeddings import EmbeddingBody
from localspec.server.dialects.infill import InfillBody, InfillWriter
from localspec.server.dialects.ollama.bodies import (
    OllamaChatBody,
    OllamaEmbedBody,
    OllamaEmbeddingsBody,
    OllamaGenerateBody,
    ShowBody,
)
from localspec.server.dialects.ollama.writer import (
    OllamaChatWriter,
    OllamaGenerateWriter,
    without_reply,
)
from localspec.server.dialects.openai.chat import ChatBody, ChatWriter
from localspec.server.dialects.openai.completions import CompletionBody, CompletionWriter
from localspec.server.dialects.openai.response_writer import ResponseWriter
from localspec.server.dialects.openai.responses import ResponseBody
from localspec.server.dialects.options import Body, ReplyBody, ServerState, read_body
from localspec.server.dialects.response_store import ResponseStore, StoredResponses
from localspec.server.dialects.tokens import DetokenizeBody, TokenizeBody
from localspec.server.dialects.writer import Writer
from localspec.server.failures import fault
from localspec.server.metrics import Metrics
from localspec.server.models.listing import Listing
from localspec.server.models.pool import ModelPool
from localspec.server.models.registry import ModelRegistry, ServedModel
from localspec.server.observer import Observer
from localspec.server.page.activity import Activity
from localspec.server.page.dialect import PageBody, PageWriter
from localspec.server.page.document import page_response
from localspec.server.reply_stream import ReplyStream, kept_alive
from localspec.server.transport.exchange import (
    MAX_BODY_BYTES,
    MAX_BODY_BYTES_WITH_IMAGES,
    Exchange,
    json_response,
)
from localspec.server.transport.senders import Senders

B = TypeVar("B", bound=Body)
W = TypeVar("W", bound=Writer[Any])
_LARGE_TEXT = 2**18  # bytes
_LATER: Any = None  # A keep-alive needs neither the vocabulary nor the prompt.


class Handlers:
    def __init__(
        self, pool: ModelPool, registry: ModelRegistry, observer: Observer, key: str | None = None
    ) -> None:
        self.pool, self._registry, self._notice = pool, registry, observer.notice
        self.metrics, self.activity = Metrics(), Activity(registry.default_name)
        self._store = ResponseStore()
        self._senders, self._large_text = Senders(self._notice, key), asyncio.Lock()
        self._listing = listing = Listing(pool, registry)
        self.posts: dict[str, Callable[[Exchange], Awaitable[object]]] = {
            "/v1/chat/completions": partial(self._reply, ChatBody, ChatWriter),
            "/v1/completions": partial(self._reply, CompletionBody, CompletionWriter),
            "/v1/responses": partial(self._reply, ResponseBody, ResponseWriter),
            "/v1/embeddings": partial(self._embed, EmbeddingBody),
            "/v1/messages": partial(self._reply, MessageBody, MessageWriter),
            "/v1/messages/count_tokens": self._count,
            "/infill": partial(self._reply, InfillBody, InfillWriter),
            "/tokenize": partial(self._convert, TokenizeBody),
            "/detokenize": partial(self._convert, DetokenizeBody),
            "/api/chat": partial(self._reply, OllamaChatBody, OllamaChatWriter),
            "/api/generate": partial(self._reply, OllamaGenerateBody, OllamaGenerateWriter),
            "/api/embed": partial(self._embed, OllamaEmbedBody),
            "/api/embeddings": partial(self._embed, OllamaEmbeddingsBody),
            "/api/show": self._show,
            "/page/chat": partial(self._reply, PageBody, PageWriter),
        }
        # A page can send a GET without an Origin, so none of these may load a model.
        self.gets: dict[str, Callable[[Request], Awaitable[Response]]] = {
            "/": self._root,
            "/page/requests": self._requests,
            "/health": self._health,
            "/metrics": self._metrics,
            "/v1/models": _listed(lambda it: listing.models(it.url.path.partition("/models/")[2])),
            "/props": _listed(lambda it: listing.props(it.query_params.get("model", ""))),
            "/api/tags": _listed(lambda _: listing.tags()),
            "/api/ps": _listed(lambda _: listing.running()),
            "/api/version": _listed(lambda _: listing.version()),
        }

    async def _root(self, _: Request) -> Response:
        return page_response()

    async def _requests(self, _: Request) -> Response:
        return json_response({"requests": self.activity.records()})

    async def _health(self, _: Request) -> Response:
        slots, busy, waiting, _cached = self.pool.load
        return json_response({"status": "ok", "slots": slots, "busy": busy, "waiting": waiting})

    async def _metrics(self, _: Request) -> Response:
        return Response(self.metrics.text(self.pool.load), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _show(self, exchange: Exchange) -> object:
        _, model = await self.read(exchange, ShowBody, embeds=None)
        return self._listing.show(model)

    async def _reply(
        self, kind: type[ReplyBody], writer_kind: type[Writer[Any]], exchange: Exchange
    ) -> object:
        body, model = await self.read(exchange, kind, embeds=False)
        if body.is_empty:
            return await self._load_or_unload(exchange, body, model)
        async with self.preparing(exchange, model, body, writer_kind) as (llm, writer):
            if writer.prepared.is_shortened:
                self._notice(f"A prompt was shortened to the context of {model.name}. Raise --ctx.")
            with ReplyStream(llm, writer.prepared, body.choices, exchange) as replies:
                self.pool.note_replies(model, exchange.progress)
                if body.stream:
                    await replies.stream(writer, lambda: self.pool.load.waiting > 0)
                    return None
                return writer.whole(await replies.whole())

    @asynccontextmanager
    async def preparing(
        self, exchange: Exchange, model: ServedModel, body: ReplyBody, writer_kind: type[W]
    ) -> AsyncIterator[tuple[LLM, W]]:
        """Lease the model and prepare the request. Meanwhile the writer gives keep-alives."""
        writer = await asyncio.to_thread(writer_kind, body, self._state(body, model, None), _LATER)
        async with AsyncExitStack() as lease:
            with kept_alive(writer, exchange):
                llm = await lease.enter_async_context(self.leased(exchange, model, body))
                writer.server = self._state(body, model, llm)
                writer.prepared = await asyncio.to_thread(
                    lambda: llm.processor.prepare(body.to_request(writer.server))
                )
            yield llm, writer

    def _state(self, body: ReplyBody, model: ServedModel, llm: LLM | None) -> ServerState:
        store = StoredResponses(self._store, body.cache_salt)
        return ServerState(model.name, llm.vocabulary if llm else _LATER, self._notice, store)

    async def _load_or_unload(self, exchange: Exchange, body: Body, model: ServedModel) -> object:
        if body.keep_seconds == 0:
            self.pool.keep(model, 0)
            return without_reply(body, model.name, "unload")
        async with self.leased(exchange, model, body):
            return without_reply(body, model.name, "load")

    async def _count(self, exchange: Exchange) -> object:
        body, model = await self.read(exchange, MessageBody, embeds=False)
        async with self.leased(exchange, model, body) as llm:
            server = self._state(body, model, llm)
            prompt = await asyncio.to_thread(lambda: llm.processor.prompt(body.to_request(server)))
        return {"input_tokens": len(prompt.tokens)}

    async def _convert(
        self, kind: type[TokenizeBody | DetokenizeBody], exchange: Exchange
    ) -> object:
        body, model = await self.read(exchange, kind, embeds=None)
        # Several large texts at once would take every thread, and the GIL most of the time.
        turn = self._large_text if exchange.body_bytes > _LARGE_TEXT else nullcontext()
        async with turn, self.leased(exchange, model, body) as worker:
            return await _of_numbers(partial(body.answer, worker.vocabulary))

    async def _embed(self, kind: type[EmbeddingBody], exchange: Exchange) -> object:
        body, model = await self.read(exchange, kind, embeds=True)
        async with self.leased(exchange, model, body) as worker:
            texts = await asyncio.to_thread(body.texts, worker)
            vectors = await _vectors(worker, texts, exchange) if texts else []
        return await _of_numbers(partial(body.answer, model.name, vectors, sum(map(len, texts))))

    async def read(
        self, exchange: Exchange, kind: type[B], *, embeds: bool | None
    ) -> tuple[B, ServedModel]:
        def read(data: bytes) -> tuple[B, ServedModel]:
            body = read_body(data, kind, self._notice)
            if isinstance(body, ReplyBody):
                body.cache_salt = self._senders.salt_for(exchange.request, body.cache_salt)
            # An empty request only loads or unloads, which any kind of model can.
            return body, self._registry.find(body.model, embeds=None if body.is_empty else embeds)

        most = MAX_BODY_BYTES_WITH_IMAGES if self.pool.loader.expects_images else MAX_BODY_BYTES
        body, model = await asyncio.to_thread(read, await exchange.body(most))
        exchange.model = "" if model == self.pool.loader.default else model.name
        return body, model

    @asynccontextmanager
    async def leased(
        self, exchange: Exchange, model: ServedModel, body: Body
    ) -> AsyncIterator[Any]:
        with self.pool.lease(model, body.keep_seconds) as worker:
            if not worker.done():
                await exchange.unless_left(asyncio.wrap_future(worker))
            yield worker.result()


def _listed(describe: Callable[[Request], object]) -> Callable[[Request], Awaitable[Response]]:
    async def get(request: Request) -> Response:
        return json_response(await asyncio.to_thread(describe, request))

    return get


async def _of_numbers(answer: Callable[[], object]) -> Response:
    """The standard encoder would hold the GIL for seconds over millions of numbers."""
    data = await asyncio.to_thread(lambda: msgspec.json.encode(answer()))
    return Response(data, media_type="application/json")


async def _vectors(worker: EmbeddingModel, texts: Texts, exchange: Exchange) -> list[Vector]:
    loop, delivered = asyncio.get_running_loop(), asyncio.Future[list[Vector] | Exception]()

    def deliver(delivery: list[Vector] | Exception) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            loop.call_soon_threadsafe(delivered.set_result, delivery)

    worker.submit(job := Job[Texts, list[Vector]](texts, deliver))
    try:
        if isinstance(result := await exchange.unless_left(delivered), Exception):
            raise fault(result)
        return result
    finally:
        job.cancelled = True
