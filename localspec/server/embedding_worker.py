"""Making one model's vectors, a batch at a time, so that other models' replies go on."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from localspec.engine.events import PrefillProgress
from localspec.llm.jobs import Job, Worker, fault
from localspec.runtime.embedder import Embedder
from localspec.server.failures import disconnected, shutting_down
from localspec.server.observer import LoadedModel, ServerLoad

Texts = Sequence[Sequence[int]]
Vectors = list[NDArray[np.float32]]
_log = logging.getLogger(__name__)


class EmbeddingWorker(Worker[Texts, Vectors]):
    def __init__(self, model: LoadedModel, embedder: Embedder) -> None:
        super().__init__(model, embedder.vocabulary)
        self._embedder, self.width = embedder, embedder.width
        self._job: Job[Texts, Vectors] | None = None
        self._vectors: Vectors = []
        self.load = ServerLoad(1)

    def step(self) -> Sequence[PrefillProgress]:
        if job := self._job or next(iter(self._take(1)), None):
            self._job, vectors = job, self._vectors
            try:
                vectors += self._embedder.embed(job.asked[len(vectors) :])
                if job.cancelled or len(vectors) == len(job.asked):
                    self._end().deliver(disconnected() if job.cancelled else vectors)
            except Exception as error:
                _log.debug("A batch could not be embedded.", exc_info=True)
                self._end().deliver(fault(error))
        self.load = ServerLoad(1, int(bool(self._job)), len(self._waiting))
        return ()

    def close(self) -> None:
        super().close()
        if self._job:
            self._end().deliver(shutting_down())

    def _end(self) -> Job[Texts, Vectors]:
        assert self._job is not None
        job, self._job, self._vectors = self._job, None, []
        return job
