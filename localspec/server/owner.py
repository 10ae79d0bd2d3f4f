"""The routes for the user who started the server. `store/servers.py` is their client."""

import asyncio
import math
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from localspec import __version__
from localspec.errors import LocalspecError
from localspec.server.failures import ApiError, as_api_error
from localspec.server.models.pool import ModelPool, Resident
from localspec.server.models.registry import ModelRegistry, ServedModel
from localspec.server.transport.exchange import json_response
from localspec.store.servers import OWNER_HEADER, OWNER_ROUTES, ModelStatus, ServerStatus, Unloaded

_UNLOAD_SECONDS = 20  # Its client waits for longer.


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
            response = json_response(msgspec.to_builtins(await self._answer(Request(scope))))
        except Exception as error:
            failure = as_api_error(error)
            response = json_response(failure.body("openai"), failure.status)
        return await response(scope, receive, send)

    async def _answer(self, request: Request) -> object:
        offered, query = request.headers.get(OWNER_HEADER, ""), request.query_params
        if not secrets.compare_digest(offered.encode(), self.key.encode()):
            raise ApiError(403, "Only the user who started the server may do this.")
        match request.method, request.scope["path"].removeprefix(OWNER_ROUTES):
            case "GET", "status":
                return await self._status(with_memory="memory" in query)
            case "POST", "unload":
                return await asyncio.to_thread(self._unload, query.get("model", ""))
            case "POST", "stop":
                self.pool.stop()
                return {}
        raise ApiError(404, "There is no such route.")

    def _unload(self, asked: str) -> Unloaded | None:
        """A loaded model is also found by its path, and even if its file is gone."""
        name = self.registry.own_name(asked)
        path = os.path.realpath(asked) if Path(asked).is_absolute() else None
        for model in self.pool.residents:
            is_meant = model.name == (name or asked) or os.path.realpath(model.named.file) == path
            if is_meant and (is_gone := self.pool.dismiss(model)):
                is_done = self.pool.is_unused(model) and is_gone.wait(_UNLOAD_SECONDS)
                return Unloaded(model.name, "unloaded" if is_done else "in_use")
        return Unloaded(name, "not_loaded") if name else None

    async def _status(self, *, with_memory: bool) -> ServerStatus:
        statuses = {model: self._of(model, it) for model, it in self.pool.residents.items()}
        for model, status in statuses.items() if with_memory else ():
            with suppress(LocalspecError, OSError):  # Its file may be gone.
                memory = await asyncio.to_thread(self.pool.loader.memory, model)
                status.memory_bytes, status.gpu_bytes = memory
        models = list(statuses.values())
        default, activity = self.registry.default_name or None, self.pool.activity or None
        return ServerStatus(version=__version__, default=default, models=models, activity=activity)

    def _of(self, model: ServedModel, resident: Resident) -> ModelStatus:
        loader, worker, recent = self.pool.loader, resident.worker, resident.recent_figures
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
            memory_bytes=None,
            gpu_bytes=None,
            tokens_per_second=recent.tokens_per_second or None,
            acceptance=recent.acceptance_rate,
            unloads_in_seconds=None if math.isinf(seconds) else seconds,
            learning=worker.learner.status if worker.learner else None,
        )
