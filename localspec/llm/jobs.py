"""How work gets from the event loop to the thread that owns the models."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from localspec.engine.events import PrefillProgress, Step
from localspec.errors import LocalspecError
from localspec.runtime.vocabulary import Vocabulary
from localspec.server.failures import (
    ApiError,
    as_api_error,
    disconnected,
    shutting_down,
    without_paths,
)
from localspec.server.observer import LoadedModel, ServerLoad

Asked = TypeVar("Asked")
Given = TypeVar("Given")


@dataclass(eq=False)
class Job(Generic[Asked, Given]):
    asked: Asked
    deliver: Callable[[Given | ApiError], None]
    """The engine's thread calls this."""
    cancelled: bool = False
    """Any thread may set it."""


class Worker(ABC, Generic[Asked, Given]):
    """A worker runs one loaded model. Only `submit` is for other threads than the engine's."""

    def __init__(self, model: LoadedModel, vocabulary: Vocabulary) -> None:
        self.model, self.vocabulary, self.load = model, vocabulary, ServerLoad()
        self.arrival = threading.Event()
        self._waiting: deque[Job[Asked, Given]] = deque()
        self._lock, self._is_closed = threading.Lock(), False

    def submit(self, job: Job[Asked, Given]) -> None:
        with self._lock:
            if self._is_closed:
                raise shutting_down()
            self._waiting.append(job)
        self.arrival.set()

    @abstractmethod
    def step(self) -> Sequence[PrefillProgress | Step]:
        """Do a little of the work, if there is any."""

    def limit_cache(self, ram: int) -> None:
        """Its prompt cache, if it has one, may take so many bytes."""

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        while self._waiting:
            self._waiting.popleft().deliver(shutting_down())

    def _take(self, most: int) -> list[Job[Asked, Given]]:
        with self._lock:
            for job in [job for job in self._waiting if job.cancelled]:
                self._waiting.remove(job)
                job.deliver(disconnected())
            return [self._waiting.popleft() for _ in range(min(most, len(self._waiting)))]


def fault(error: Exception) -> ApiError:
    """What fails on the engine's thread is never the request's fault."""
    if isinstance(error, LocalspecError):
        return ApiError(500, without_paths(str(error), "The model failed."), logged=str(error))
    return as_api_error(error)
