"""How work gets from any thread to the one that steps a loaded model."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Generic, NamedTuple, Self, TypeVar

from localspec.engine.events import PrefillProgress, Step
from localspec.errors import CancelledError, ClosedError
from localspec.llm.learner import Learner

if TYPE_CHECKING:  # It loads llama.cpp.
    from localspec.runtime.vocabulary import Vocabulary

Asked = TypeVar("Asked")
Given = TypeVar("Given")


class LoadedModel(NamedTuple):
    name: str
    backend: str
    context: int
    drafters: tuple[str, ...] = ()
    learned_gain: float | None = None


class Load(NamedTuple):
    slots: int = 0
    busy: int = 0
    waiting: int = 0
    prompt_cache_bytes: int = 0


@dataclass(eq=False)
class Job(Generic[Asked, Given]):
    asked: Asked
    deliver: Callable[[Given | Exception], None]
    """The thread that steps the model calls this."""
    cancelled: bool = False
    """Any thread may set it."""


class Worker(ABC, Generic[Asked, Given]):
    """A worker runs one loaded model, which leaving it frees. Any thread may call `submit`."""

    vocabulary: "Vocabulary"

    def __init__(self) -> None:
        self.load, self.arrival = Load(), threading.Event()
        self.learner: Learner | None = None
        self.has_company = False
        """Another model's replies wait for each of this one's steps."""
        self._waiting: deque[Job[Asked, Given]] = deque()
        self._resources, self._lock, self._is_closed = ExitStack(), threading.Lock(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._resources:
            self.refuse_jobs()

    @property
    @abstractmethod
    def model(self) -> LoadedModel: ...

    @abstractmethod
    def step(self) -> Sequence[PrefillProgress | Step]:
        """Do a little of the work, if there is any."""

    def submit(self, job: Job[Asked, Given]) -> None:
        with self._lock:
            if self._is_closed:
                raise ClosedError
            self._waiting.append(job)
        self.arrival.set()

    def refuse_jobs(self) -> None:
        """Those that have begun fail too."""
        with self._lock:
            self._is_closed = True
        while self._waiting:
            self._waiting.popleft().deliver(ClosedError())

    def _next_jobs(self, most: int) -> list[Job[Asked, Given]]:
        """They wait on until `_take`."""
        with self._lock:
            for job in [job for job in self._waiting if job.cancelled]:
                self._waiting.remove(job)
                job.deliver(CancelledError())
            return list(islice(self._waiting, most))

    def _take(self, job: Job[Asked, Given]) -> None:
        with self._lock:
            self._waiting.remove(job)
