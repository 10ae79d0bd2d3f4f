"""The routes, and the checks that come before them."""

import asyncio
import json
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.concurrency import run_in_threadpool
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from localspec.chat.processor import PreparedRequest, RequestProcessor
from localspec.engine.events import Finished
from localspec.errors import LocalspecError
from localspec.reporting import MIB
from localspec.server.access import LOOPBACK_ORIGINS, Access
from localspec.server.dialects.anthropic import MessageBody
from localspec.server.dialects.chat import ChatBody
from localspec.server.dialects.completions import CompletionBody
from localspec.server.dialects.options import Body, read_body
from localspec.server.dialects.parsing import Json
from localspec.server.dialects.responses import ResponseBody
from localspec.server.failures import ApiError, as_api_error, describe, disconnected
from localspec.server.metrics import Metrics
from localspec.server.observer import Observer, RequestRecord
from localspec.server.reply_stream import ReplyStream
from localspec.server.worker import Worker

MAX_BODY_BYTES = 8 * MIB
_BODY_SECONDS = 60.0
_COUNT, _MODELS = "/v1/messages/count_tokens", "/v1/models"
_POSTS: Mapping[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponseBody,
    "/v1/messages": MessageBody,
    _COUNT: MessageBody,
}
_GETS = (_MODELS, "/health", "/metrics")
_log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class App:
    model: str
    context: int
    processor: RequestProcessor
    worker: Worker
    access: Access
    observer: Observer
    max_queue: int

    def __post_init__(self) -> None:
        self._metrics, self._started = Metrics(), int(time.time())
        self._admitted = 0
        """This counts the requests that are being parsed, are waiting, or have a slot."""

    def asgi(self) -> ASGIApp:
        return CORSMiddleware(
            self._handle,
            allow_origins=self.access.origins,
            allow_origin_regex=LOOPBACK_ORIGINS,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, route = Request(scope, receive), _route(scope["path"])
        headers, started, outcome = request.headers, time.monotonic(), _Outcome()
        try:
            self.access.check_sender(headers.get("host", ""), headers.get("origin"))
            if route != "/health":
                self.access.check_key(
                    headers.get("authorization", ""), headers.get("x-api-key", "")
                )
            _check_method(request.method, route)
            if route in _GETS:
                await self._get(route, scope["path"])(scope, receive, send)
                return
            await self._post(request, route, send, outcome)
            status, cause = 200, ""
        except Exception as error:
            if not isinstance(error, ApiError | LocalspecError):
                _log.debug("A request failed.", exc_info=True)
            error.__traceback__ = None  # Its frames hold the body, and the error itself.
            failure = as_api_error(error)
            status, cause = failure.status, failure.code or failure.param or ""
            if not outcome.is_streaming:
                is_anthropic = "/messages" in route or "anthropic-version" in headers
                await _failed(*describe(error, anthropic=is_anthropic))(scope, receive, send)
        served = RequestRecord(route, status, time.monotonic() - started, outcome.finished, cause)
        self._metrics.record(served)
        self.observer.served(served)

    def _get(self, route: str, path: str) -> Response:
        load = self.worker.load
        if route == "/metrics":
            return Response(self._metrics.text(load), media_type=CONTENT_TYPE_PLAIN_0_0_4)
        if route == "/health":
            counts = {"slots": load.slots, "busy": load.busy, "waiting": load.waiting}
            return _json({"status": "ok", **counts})
        record = model_record(self.model, self.context, self._started)
        return _json(model_list(record) if path.rstrip("/").endswith("/models") else record)

    async def _post(self, request: Request, route: str, send: Send, outcome: "_Outcome") -> None:
        if self._admitted >= self.worker.load.slots + self.max_queue:
            cause = f"All slots are busy, and {self.max_queue} requests may wait."
            fix = "Try again, or raise --parallel or --max-queue."
            raise ApiError(429, f"{cause} {fix}", code="queue_full")
        self._admitted += 1
        try:
            data = await _read(request)
            if route == _COUNT:
                result = {"input_tokens": await run_in_threadpool(self._count, data)}
            else:
                body, prepared = await run_in_threadpool(self._prepare, data, route)
                writer = body.writer(self.model, len(prepared.prompt))
                with ReplyStream(self.worker, prepared, request.receive) as outcome.reply_stream:
                    if body.stream:
                        await outcome.reply_stream.stream(writer, send)
                        return
                    result = writer.whole(await outcome.reply_stream.whole())
        finally:
            self._admitted -= 1
        await _json(result)(request.scope, request.receive, send)

    def _prepare(self, data: bytes, route: str) -> tuple[Body, PreparedRequest]:
        body = read_body(data, _POSTS[route], self.observer.ignored)
        return body, self.processor.prepare(body.to_request())

    def _count(self, data: bytes) -> int:
        body = read_body(data, MessageBody, self.observer.ignored)
        return len(self.processor.prompt(body.to_request()).tokens)


class _Outcome:
    reply_stream: ReplyStream | None = None

    @property
    def is_streaming(self) -> bool:
        return bool(self.reply_stream and self.reply_stream.is_streaming)

    @property
    def finished(self) -> Finished | None:
        return self.reply_stream.finished if self.reply_stream else None


def _route(path: str) -> str:
    """Clients disagree on whether a base URL ends in /v1, so it may be missing or doubled."""
    path = "/" + path.strip("/").removeprefix("v1/").removeprefix("v1/")
    path = "/models" if path.startswith("/models/") else path
    return next((each for each in (*_POSTS, *_GETS) if each.removeprefix("/v1") == path), "other")


def _check_method(method: str, route: str) -> None:
    if route == "other":
        raise ApiError(404, f"There is no such route. There are {', '.join([*_POSTS, *_GETS])}.")
    if method not in (allowed := ("GET", "HEAD") if route in _GETS else ("POST",)):
        raise ApiError(405, f"{route} takes {allowed[0]}.")


async def _read(request: Request) -> bytes:
    data, declared = bytearray(), int(request.headers.get("content-length", 0))
    if request.headers.get("content-encoding", "identity") != "identity":
        raise ApiError(415, "The body is compressed. Send it as it is.")
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if max(declared, len(data)) > MAX_BODY_BYTES:
                    limit = f"{MAX_BODY_BYTES // MIB} MiB"
                    raise ApiError(413, f"The body is over {limit}. Send less.", code="too_large")
    except ClientDisconnect:
        raise disconnected() from None
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive in {_BODY_SECONDS:.0f} s.") from None
    return bytes(data)


def _json(body: object, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def _failed(status: int, body: object) -> Response:
    response = _json(body, status)
    response.headers.update(
        {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(status, {})
    )
    return response


def model_record(name: str, context: int, created: int) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "localspec",
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        # Editors look for the context under each of these names.
        **dict.fromkeys(("max_model_len", "context_length", "max_input_tokens"), context),
    }


def model_list(record: Json) -> Json:
    ends = {"first_id": record["id"], "last_id": record["id"], "has_more": False}
    return {"object": "list", "data": [record], **ends}
