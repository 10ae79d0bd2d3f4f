"""One request's reply, from the worker's steps to the client's socket."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import replace

from starlette.types import Receive, Send

from localspec.chat.processor import PreparedRequest
from localspec.chat.reasoning import joined
from localspec.engine.events import Finished, Piece, Step
from localspec.server.dialects.writer import Answer, Writer
from localspec.server.failures import ApiError, disconnected
from localspec.server.worker import Delivery, Job, Worker

_KEEP_ALIVE_SECONDS = 5.0
_CHUNK_SECONDS = 0.04  # Steps that come quicker than this share a chunk.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ReplyStream:
    """Use as a context manager. Leaving it, or the client's leaving, frees the slot."""

    def __init__(self, worker: Worker, prepared: PreparedRequest, receive: Receive) -> None:
        self._worker, self._parser, self._receive = worker, prepared.parser, receive
        self._loop = asyncio.get_running_loop()
        self._deliveries = asyncio.Queue[Delivery | None]()
        self._job = Job(prepared, self._deliver)
        self._held: Step | None = None
        self._next_chunk = 0.0
        self.finished: Finished | None = None
        self.is_streaming = False

    def __enter__(self) -> "ReplyStream":
        self._worker.submit(self._job)
        self._watcher = asyncio.create_task(self._watch())
        return self

    def __exit__(self, *_: object) -> None:
        self._job.cancelled = True
        self._watcher.cancel()
        del self._job, self._watcher  # Both point back here, and a cycle would keep the prompt.

    async def whole(self) -> Answer:
        async for part in self._parts():
            if isinstance(part, Answer):
                break
        assert isinstance(part, Answer)
        return part

    async def stream(self, writer: Writer, send: Send) -> None:
        async def write(events: Iterable[str], *, more: bool = True) -> None:
            if (body := "".join(events).encode()) or not more:
                await send({"type": "http.response.body", "body": body, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self.is_streaming, written = True, self._loop.time()
        await write(writer.opening())
        try:
            async for part in self._parts():
                if isinstance(part, Answer):
                    await write(writer.closing(part), more=False)
                elif part or self._loop.time() - written >= _KEEP_ALIVE_SECONDS:
                    written, events = self._loop.time(), (e for p in part for e in writer.piece(p))
                    await write(events if part else writer.keep_alive())
        except ApiError as error:
            await write(writer.failure(error), more=False)
            raise

    async def _parts(self) -> AsyncIterator[list[Piece] | Answer]:
        pieces, reasoning_tokens = list[Piece](), 0
        while not isinstance(delivery := await self._deliveries.get(), Finished):
            if isinstance(delivery, ApiError):
                raise delivery
            new = self._parser.read(delivery.pieces) if delivery else []
            if delivery and any(piece.reasoning for piece in new):
                reasoning_tokens += delivery.tokens
            pieces += new
            yield new
        self.finished = delivery
        if delivery.reason == "interrupted":
            raise disconnected()
        held = self._parser.read(delivery.pieces)
        rest, calls = self._parser.finish()
        yield held + rest
        reasoning, text = (joined(pieces + held + rest, reasoning=kind) for kind in (True, False))
        yield Answer(reasoning, text, calls, delivery, reasoning_tokens)

    def _deliver(self, delivery: Delivery) -> None:
        """The worker's thread runs this, and waits for the GIL whenever the event loop wakes."""
        due: list[Delivery] = [self._held] if self._held else []
        if isinstance(delivery, Step):
            if held := self._held:
                pieces, tokens = held.pieces + delivery.pieces, held.tokens + delivery.tokens
                delivery = replace(delivery, pieces=pieces, tokens=tokens)
            if delivery.elapsed < self._next_chunk:
                self._held = delivery
                return
            due, self._next_chunk = [], delivery.elapsed + _CHUNK_SECONDS
        self._held = None
        with suppress(RuntimeError):  # The event loop has closed.
            for each in (*due, delivery):
                self._loop.call_soon_threadsafe(self._deliveries.put_nowait, each)

    async def _watch(self) -> None:
        """The body has been read, so all that can still be received is the disconnection."""
        while not self._job.cancelled:
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    message = await self._receive()
                self._job.cancelled = message["type"] == "http.disconnect"
            except TimeoutError:
                self._deliveries.put_nowait(None)
