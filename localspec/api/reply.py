"""A reply that is generated while the caller iterates over it."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from localspec.engine.events import Finished, FinishReason, Piece, Started, Statistics, Step
from localspec.errors import CancelledError
from localspec.messages.conversation import ToolCall
from localspec.pipeline.output import as_message, joined
from localspec.pipeline.request import ChatRequest
from localspec.runtime.interrupts import deferred_interrupt

if TYPE_CHECKING:
    from localspec.llm.llm import LLM


class Reply(Iterator[str]):
    """It yields the answer a few tokens at a time. The attributes describe all of it so far."""

    def __init__(
        self,
        llm: "LLM",
        request: ChatRequest,
        lock: AbstractContextManager[object],
        thread: Executor,
    ) -> None:
        """The model is stepped only under the `lock`, and for `async for` on that `thread`."""
        self.text = self.reasoning = ""
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._lock, self._thread, self._id = lock, thread, secrets.token_hex(4)
        self._pieces: list[Piece] = []
        self._started: Started | None = None
        self._is_stopped = self._is_awaited = False
        self._events = llm.generate(request, lambda: self._is_stopped)

    @property
    def statistics(self) -> Statistics:
        return self._start().statistics

    @property
    def seed(self) -> int:
        return self._start().seed

    @property
    def tool_calls(self) -> list[ToolCall]:
        calls = as_message(self._pieces).calls
        return [call._replace(id=f"{self._id}{at}") for at, call in enumerate(calls)]

    @property
    def message(self) -> dict[str, Any]:
        """Append this to the messages of the next request."""
        calls = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": json.dumps(it)}}
            for name, it, id_ in self.tool_calls
        ]
        others = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in others.items() if v}

    def __next__(self) -> str:
        while self.finish_reason is None:
            if text := self._advance():
                return text
        raise StopIteration

    async def __aiter__(self) -> AsyncIterator[str]:
        self._is_awaited = True
        try:
            while self.finish_reason is None:
                if text := await asyncio.wrap_future(self._thread.submit(self._advance)):
                    yield text
        finally:
            if self.finish_reason is None:
                self._is_stopped = True
                self._thread.submit(self.stop)

    def stop(self) -> None:
        self._is_stopped = True
        while self.finish_reason is None:
            self._advance()

    def _start(self) -> Started:
        while self._started is None and self.finish_reason is None:
            self._advance()
        return self._started or Started(0, Statistics(), 0)

    def _advance(self) -> str:
        """Take one event, and return what it adds to the answer."""
        with self._lock, deferred_interrupt() as interrupted:
            try:
                text = self._add(next(self._events)) if self.finish_reason is None else ""
            except CancelledError:  # It was stopped before it had a slot.
                self.finish_reason, text = "interrupted", ""
            except BaseException:
                self.finish_reason = "interrupted"
                raise
        if interrupted.is_set():
            self.stop()
            raise KeyboardInterrupt
        return text

    def _add(self, event: object) -> str:
        match event:
            case Started():
                self._started = event
            case Step():
                self.tokens += event.token_ids
            case Finished():
                self.finish_reason = event.reason
        pieces = event.pieces if isinstance(event, Step | Finished) else ()
        self._pieces += pieces
        self.reasoning += joined(pieces, reasoning=True)
        self.text += (text := joined(pieces, reasoning=False))
        return text
