"""What each route does. Whatever may take long runs off the event loop."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import Response

from localspec.llm.jobs import Job
from localspec.pipeline.processor import PreparedRequest
from localspec.server.dialects.anthropic.messages import MessageBody
from localspec.server.dialects.embeddings import (
    EmbeddingBody,
    OllamaEmbedBody,
    OllamaEmbeddingsBody,
)
from localspec.server.dialects.infill import InfillBody
from localspec.server.dialects.ollama.bodies import (
    OllamaBody,
    OllamaChatBody,
    OllamaGenerateBody,
    ShowBody,
)
from localspec.server.dialects.openai.chat import ChatBody
from localspec.server.dialects.openai.completions import CompletionBody
from localspec.server.dialects.openai.responses import ResponseBody
from localspec.server.dialects.options import Body, Host, ReplyBody, read_body
from localspec.server.dialects.response_store import ResponseStore, StoredResponses
from localspec.server.dialects.tokens import DetokenizeBody, TokenizeBody
from localspec.server.dialects.writer import Writer
from localspec.server.embedding_worker import EmbeddingWorker, Texts, Vectors
from localspec.server.failures import ApiError
from localspec.server.metrics import Metrics
from localspec.server.models.listing import Listing
from localspec.server.models.pool import ModelPool
from localspec.server.models.registry import Offer, Offers
from localspec.server.observer import Observer
from localspec.server.page.activity import Activity
from localspec.server.page.dialect import PageBody
from localspec.server.page.document import page_response
from localspec.server.reply_stream import ReplyStream
from localspec.server.reply_worker import ReplyWorker
from localspec.server.transport.exchange import (
    MAX_BODY_BYTES,
    MAX_BODY_BYTES_WITH_IMAGES,
    Exchange,
    json_response,
)
from localspec.server.transport.senders import Senders

B = TypeVar("B", bound=Body)
_LARGE_TEXT = 2**18  # bytes


class Handlers:
    def __init__(self, pool: ModelPool, offers: Offers, observer: Observer) -> None:
        self.pool, self._offers, self._notice = pool, offers, observer.notice
        self.metrics, self.activity, self._store = Metrics(), Activity(), ResponseStore()
        self._senders, self._large_text = Senders(self._notice), asyncio.Lock()
        self._listing = listing = Listing(pool, offers)
        self.posts: dict[str, Callable[[Exchange], Awaitable[object]]] = {
            "/v1/chat/completions": partial(self._reply, ChatBody),
            "/v1/completions": partial(self._reply, CompletionBody),
            "/v1/responses": partial(self._reply, ResponseBody),
            "/v1/embeddings": partial(self._embed, EmbeddingBody),
            "/v1/messages": partial(self._reply, MessageBody),
            "/v1/messages/count_tokens": self._count,
            "/infill": partial(self._reply, InfillBody),
            "/tokenize": partial(self._convert, TokenizeBody),
            "/detokenize": partial(self._convert, DetokenizeBody),
            "/api/chat": partial(self._reply, OllamaChatBody),
            "/api/generate": partial(self._reply, OllamaGenerateBody),
            "/api/embed": partial(self._embed, OllamaEmbedBody),
            "/api/embeddings": partial(self._embed, OllamaEmbeddingsBody),
            "/api/show": self._show,
            "/page/chat": partial(self._reply, PageBody),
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
        return json_response({"requests": self.activity.records(self._offers.default_name)})

    async def _health(self, _: Request) -> Response:
        slots, busy, waiting, _cached = self.pool.load
        return json_response({"status": "ok", "slots": slots, "busy": busy, "waiting": waiting})

    async def _metrics(self, _: Request) -> Response:
        return Response(self.metrics.text(self.pool.load), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _show(self, exchange: Exchange) -> object:
        _, offer = await self._read(exchange, ShowBody, embeds=None)
        return self._listing.show(offer)

    async def _reply(self, kind: type[ReplyBody], exchange: Exchange) -> object:
        body, offer = await self._read(exchange, kind, embeds=False)
        if isinstance(body, OllamaBody) and body.is_empty:
            return await self._load_or_unload(exchange, body, offer)
        async with self._leased(exchange, offer, body) as worker:
            prepared, writer = await asyncio.to_thread(self._prepare, body, offer, worker)
            with ReplyStream(worker, prepared, body.choices, exchange) as replies:
                if body.stream:
                    await replies.stream(writer, lambda: self.pool.load.waiting > 0)
                    return None
                return writer.whole(await replies.whole())

    def _prepare(
        self, body: ReplyBody, offer: Offer, worker: ReplyWorker
    ) -> tuple[PreparedRequest, Writer]:
        host = self._host(body, offer, worker)
        prepared = worker.processor.prepare(body.to_request(host))
        if prepared.is_shortened:
            self._notice(f"A prompt was shortened to the context of {offer.name}. Raise --ctx.")
        return prepared, body.writer(host, prepared)

    def _host(self, body: ReplyBody, offer: Offer, worker: ReplyWorker) -> Host:
        store = StoredResponses(self._store, body.cache_salt)
        return Host(offer.name, worker.vocabulary, self._notice, store)

    async def _load_or_unload(self, exchange: Exchange, body: OllamaBody, offer: Offer) -> object:
        if body.keep_seconds == 0:
            self.pool.keep(offer, 0)
            return body.without_reply(offer.name, "unload")
        async with self._leased(exchange, offer, body):
            return body.without_reply(offer.name, "load")

    async def _count(self, exchange: Exchange) -> object:
        body, offer = await self._read(exchange, MessageBody, embeds=False)
        async with self._leased(exchange, offer, body) as worker:
            host = self._host(body, offer, worker)
            prompt = await asyncio.to_thread(lambda: worker.processor.prompt(body.to_request(host)))
        return {"input_tokens": len(prompt.tokens)}

    async def _convert(
        self, kind: type[TokenizeBody | DetokenizeBody], exchange: Exchange
    ) -> object:
        body, offer = await self._read(exchange, kind, embeds=None)
        # Several large texts at once would take every thread, and the GIL most of the time.
        turn = self._large_text if exchange.body_bytes > _LARGE_TEXT else nullcontext()
        async with turn, self._leased(exchange, offer, body) as worker:
            return await _of_numbers(partial(body.answer, worker.vocabulary))

    async def _embed(self, kind: type[EmbeddingBody], exchange: Exchange) -> object:
        body, offer = await self._read(exchange, kind, embeds=True)
        async with self._leased(exchange, offer, body) as worker:
            context = worker.model.context
            texts = await asyncio.to_thread(body.texts, worker.vocabulary, context, worker.width)
            vectors = await _vectors(worker, texts, exchange) if texts else []
        return await _of_numbers(partial(body.answer, offer.name, vectors, sum(map(len, texts))))

    async def _read(
        self, exchange: Exchange, kind: type[B], *, embeds: bool | None
    ) -> tuple[B, Offer]:
        def read(data: bytes) -> tuple[B, Offer]:
            body = read_body(data, kind, self._notice)
            if isinstance(body, ReplyBody):
                body.cache_salt = self._senders.salt_for(exchange.request, body.cache_salt)
            # An empty request only loads or unloads, which any kind of model can.
            is_empty = isinstance(body, OllamaBody) and body.is_empty
            return body, self._offers.find(body.model, embeds=None if is_empty else embeds)

        most = MAX_BODY_BYTES_WITH_IMAGES if self.pool.loader.expects_images else MAX_BODY_BYTES
        body, offer = await asyncio.to_thread(read, await exchange.body(most))
        exchange.model = "" if offer == self.pool.loader.default else offer.name
        return body, offer

    @asynccontextmanager
    async def _leased(self, exchange: Exchange, offer: Offer, body: Body) -> AsyncIterator[Any]:
        with self.pool.lease(offer, body.keep_seconds) as worker:
            is_ready = worker.done()
            yield (
                worker.result()
                if is_ready
                else await exchange.unless_left(asyncio.wrap_future(worker))
            )


def _listed(describe: Callable[[Request], object]) -> Callable[[Request], Awaitable[Response]]:
    async def get(request: Request) -> Response:
        return json_response(await asyncio.to_thread(describe, request))

    return get


async def _of_numbers(answer: Callable[[], object]) -> Response:
    """The standard encoder would hold the GIL for seconds over millions of numbers."""
    data = await asyncio.to_thread(lambda: msgspec.json.encode(answer()))
    return Response(data, media_type="application/json")


async def _vectors(worker: EmbeddingWorker, texts: Texts, exchange: Exchange) -> Vectors:
    loop, delivered = asyncio.get_running_loop(), asyncio.Future[Vectors | ApiError]()

    def deliver(delivery: Vectors | ApiError) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            loop.call_soon_threadsafe(delivered.set_result, delivery)

    worker.submit(job := Job[Texts, Vectors](texts, deliver))
    try:
        if isinstance(result := await exchange.unless_left(delivered), ApiError):
            raise result
        return result
    finally:
        job.cancelled = True
