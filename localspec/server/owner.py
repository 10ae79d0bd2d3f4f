"""The routes for the user who started the server. `store/servers.py` is their client."""

import asyncio
import math
import secrets
from dataclasses import dataclass, field

import msgspec
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from localspec import __version__
from localspec.server.failures import ApiError, as_api_error
from localspec.server.models.pool import ModelPool, Resident
from localspec.server.models.registry import ModelRegistry, ServedModel
from localspec.server.transport.exchange import json_response
from localspec.store.servers import OWNER_HEADER, OWNER_ROUTES, ModelStatus, ServerStatus


@dataclass
class OwnerRoutes:
    """These stand before the app, so that they answer however full its queue is."""

    app: ASGIApp
    pool: ModelPool
    registry: ModelRegistry
    key: str = field(default_factory=secrets.token_hex)

    async def asgi(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["path"].startswith(OWNER_ROUTES):
            return await self.app(scope, receive, send)
        try:
            response = json_response(await asyncio.to_thread(self._answer, Request(scope)))
        except Exception as error:
            failure = as_api_error(error)
            response = json_response(failure.body("openai"), failure.status)
        return await response(scope, receive, send)

    def _answer(self, request: Request) -> object:
        offered = request.headers.get(OWNER_HEADER, "")
        if not secrets.compare_digest(offered.encode(), self.key.encode()):
            raise ApiError(403, "Only the user who started the server may do this.")
        match request.method, request.scope["path"].removeprefix(OWNER_ROUTES):
            case "GET", "status":
                return msgspec.to_builtins(self._status("memory" in request.query_params))
        raise ApiError(404, "There is no such route.")

    def _status(self, with_memory: bool) -> ServerStatus:
        models = [self._of(*each, with_memory) for each in self.pool.residents.items()]
        return ServerStatus(version=__version__, default=self.registry.default_name, models=models)

    def _of(self, model: ServedModel, resident: Resident, with_memory: bool) -> ModelStatus:
        loader, worker, recent = self.pool.loader, resident.worker, resident.recent_figures
        memory, on_gpus = loader.memory(model) if with_memory else (None, None)
        seconds = max(0.0, self.pool.seconds_left.get(model, 0.0))
        return ModelStatus(
            name=model.name,
            reference=model.named.reference,
            path=str(model.named.file),
            backend=worker.model.backend,
            context=worker.model.context,
            slots=worker.load.slots,
            busy=worker.load.busy,
            drafters=list(worker.model.drafters),
            reads_images=loader.reads_images(model),
            memory_bytes=memory,
            gpu_bytes=on_gpus,
            tokens_per_second=recent.tokens_per_second or None,
            acceptance=recent.acceptance_rate,
            unloads_in_seconds=None if math.isinf(seconds) else seconds,
        )
