"""A model that gives one vector for each text, for `serve` and the API."""

import atexit
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing

import numpy as np
from numpy.typing import NDArray

from localspec.engine.events import PrefillProgress
from localspec.errors import CancelledError, ClosedError, OptionError
from localspec.llm.jobs import Job, Load, LoadedModel, Worker
from localspec.llm.loader import start_threads
from localspec.pipeline.length import start_of
from localspec.pipeline.processor import known_tokens
from localspec.plan.embedding import EmbeddingPlan
from localspec.reporting import Reporter
from localspec.runtime.embedder import Embedder
from localspec.runtime.model import Model

Texts = Sequence[Sequence[int]]
Vector = NDArray[np.float32]
_log = logging.getLogger(__name__)


class EmbeddingModel(Worker[Texts, list[Vector]]):
    """It takes a batch at a time, so that other models' replies go on."""

    def __init__(
        self, plan: EmbeddingPlan, threads: int, workers: Sequence[str], reporter: Reporter
    ) -> None:
        super().__init__()
        self._plan, self.load, files = plan, Load(1), plan.files
        self._job: Job[Texts, list[Vector]] | None = None
        self._vectors: list[Vector] = []
        with ExitStack() as resources:
            pool = start_threads(threads, resources)
            with reporter.task(f"Loading {files.name}") as advance:
                weights = Model(
                    files.shards,
                    plan.placement,
                    name=files.name,
                    mapped=plan.on_gpu,
                    workers=workers,
                    advance=advance,
                )
            resources.enter_context(closing(weights))
            files.check_unchanged()
            self._embedder = resources.enter_context(
                closing(Embedder(weights, plan.layout, threads))
            )
            pool.attach(self._embedder.handle)
            self._resources = resources.pop_all()
        atexit.register(self.close)  # Metal aborts at exit over weights that are still loaded.
        self._resources.callback(atexit.unregister, self.close)
        self.vocabulary, self.width = weights.vocabulary, self._embedder.width

    @property
    def model(self) -> LoadedModel:
        plan = self._plan
        return LoadedModel(plan.files.name, "GPU" if plan.on_gpu else "CPU", plan.layout.capacity)

    def prepare(
        self, texts: Sequence[str | Sequence[int]], dimensions: int | None, *, truncate: bool
    ) -> Texts:
        if not 0 <= (dimensions or 0) <= self.width:
            cause = f"This model's vectors have {self.width} `dimensions`."
            raise OptionError("dimensions", cause, "Ask for no more.")
        return [self._tokens(text, f"input[{at}]", truncate) for at, text in enumerate(texts)]

    def embed(self, texts: Sequence[str], dimensions: int | None, truncate: bool) -> Vector:
        """This is for a caller that has the model to itself. It returns a row for each text."""
        if self._is_closed:
            raise ClosedError
        tokens, vectors = self.prepare(texts, dimensions, truncate=truncate), list[Vector]()
        while len(vectors) < len(tokens):
            vectors += self._embedder.embed(tokens[len(vectors) :])
        rows = [unit_vector(vector, dimensions) for vector in vectors]
        return np.array(rows, np.float32).reshape(len(rows), dimensions or self.width)

    def step(self) -> Sequence[PrefillProgress]:
        if job := self._job or next(iter(self._next_jobs(1)), None):
            if not self._job:
                self._take(job)
            self._job, vectors = job, self._vectors
            try:
                vectors += self._embedder.embed(job.asked[len(vectors) :])
                if job.cancelled or len(vectors) == len(job.asked):
                    self._end().deliver(CancelledError() if job.cancelled else vectors)
            except Exception as error:
                _log.debug("A batch could not be embedded.", exc_info=True)
                self._end().deliver(error)
        self.load = Load(1, int(bool(self._job)), len(self._waiting))
        return ()

    def refuse_jobs(self) -> None:
        super().refuse_jobs()
        if self._job:
            self._end().deliver(ClosedError())

    def _end(self) -> Job[Texts, list[Vector]]:
        assert self._job is not None
        job, self._job, self._vectors = self._job, None, []
        return job

    def _tokens(self, text: str | Sequence[int], place: str, truncate: bool) -> list[int]:
        """A control token's spelling is that token, since clients of some models append the end."""
        vocabulary, context, is_whole = self.vocabulary, self.model.context, True
        if isinstance(text, str):
            tokens = vocabulary.tokenize(
                start := start_of(text, context), parse_control=True, enclose=True
            )
            is_whole = len(start) == len(text)
        else:
            tokens = list(known_tokens(text, vocabulary, "input"))
        if not tokens:
            raise OptionError(place, f"`{place}` is empty.", "Give it some text.")
        if len(tokens) <= context and (is_whole or truncate):
            return tokens
        if not truncate:
            count = len(tokens) if is_whole else "far more"
            limit = f"This model's maximum context length is {context} tokens"
            cause = f"{limit}, and `{place}` has {count}."
            fix = "Split it, or set `truncate`."
            raise OptionError(place, cause, fix, code="context_length_exceeded")
        # The vector may be read from the token that closes a text, so that one stays.
        is_closed = tokens[-1] in vocabulary.control_tokens.values()
        return [*tokens[: context - 1], tokens[-1 if is_closed else context - 1]]


def unit_vector(vector: Vector, dimensions: int | None) -> Vector:
    """Its length is 1, also when it is cut to fewer dimensions."""
    vector = vector[: dimensions or None]
    return vector / np.float32(np.linalg.norm(vector) or 1)
