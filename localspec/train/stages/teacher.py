"""The target at work on many prompts at once, with its states and odds written down."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from localspec.engine.decoder import Logits, shared_prefix
from localspec.engine.detokenizer import IncrementalDetokenizer
from localspec.engine.request import Request
from localspec.engine.sampling.sampler import Sampler
from localspec.errors import LocalspecError, PromptTooLongError
from localspec.llm.llm import LLM
from localspec.messages.case import Case
from localspec.pipeline.output import as_message
from localspec.pipeline.processor import PreparedRequest
from localspec.pipeline.request import ChatRequest
from localspec.runtime.batches.part import Part
from localspec.runtime.context import Context
from localspec.runtime.layout import Wiring
from localspec.sampling import Sampling, Settings
from localspec.train.data.features import LIKELIEST, Rows, packed, row_type, unpacked
from localspec.train.data.split import MOST_INVENTED_TOKENS, TeacherJob, TokenCase

_FEWEST_REPLY_TOKENS = 16
_TIMED_TOKENS = 64
_NEAR_TOP = 10.0  # Tokens further behind the best hold too little probability to matter.


Store = Callable[[TeacherJob, Rows, int], None]


class Pace(NamedTuple):
    """These are seconds, as measured on the loaded target."""

    prefill: float
    """A prompt's token takes so long, or `scored_prefill` if its odds are wanted too."""
    scored_prefill: float
    step: float
    """A step writes a token in each of the `slots`."""
    slots: int


@dataclass
class _Generation:
    job: TeacherJob
    tokens: list[int]
    first: int
    sampler: Sampler
    reply: IncrementalDetokenizer


class _RowLimit:
    """This follows how many rows a batch may have, if it is to end within so many seconds."""

    def __init__(self, seconds: float, most: int) -> None:
        self._seconds, self._most = seconds, most
        self.rows = most if math.isinf(seconds) else 1

    def observe(self, rows: int, seconds: float) -> None:
        if seconds > self._seconds:
            self.rows = max(1, self.rows // 2, int(rows * self._seconds / seconds))
        elif (fitting := int(min(rows * self._seconds / seconds, 2 * rows))) > self.rows:
            self.rows = min(fitting, self._most)


class Teacher:
    """Unlike the engine, the teacher never drafts, and wants odds that the engine skips."""

    def __init__(
        self,
        llm: LLM,
        wiring: Wiring,
        context: Context | None = None,
        batch_seconds: float = math.inf,
    ) -> None:
        """With a `context` of its own on the same weights, it leaves the LLM's caches alone."""
        self._context = context = context or llm.pair.context
        self._prefill_limit, self._scoring_limit, self._step_limit = (
            _RowLimit(batch_seconds, most)
            for most in (context.layout.batch, context.layout.outputs, len(context.slots))
        )
        self._processor, self._vocabulary = llm.processor, llm.vocabulary
        self._logs = context.tap(wiring).logs
        # Row i of a slot belongs to token i of its cache.
        self._rows = [np.zeros(context.capacity, row_type(log.width)) for log in self._logs]
        self._running: dict[int, _Generation] = {}  # by slot
        self.unfit: set[Case] = set()
        self.refusal: LocalspecError | None = None

    def prepare(self, case: Case, settings: Settings | None = None) -> PreparedRequest | None:
        """Return the request of its first turn, unless that leaves no room for a reply."""
        request = ChatRequest(messages=case.opening, settings=settings or {}, may_forget=True)
        try:
            prepared = self._processor.prepare(request)
            fewest = min(_FEWEST_REPLY_TOKENS, prepared.request.max_tokens or _FEWEST_REPLY_TOKENS)
            if len(prepared.prompt) + fewest <= self._context.capacity:
                return prepared
        except PromptTooLongError:
            pass
        except LocalspecError as error:
            self.refusal = error
        self.unfit.add(case)
        return None

    def pace(self, text: Sequence[int]) -> Pace:
        """Time a few batches of a text."""
        slots, sampler = self._context.slots, Sampler(Sampling(seed=0), self._vocabulary.suppressed)

        def timed(parts: dict[int, Part], *, samples: bool = False) -> float:
            started = time.perf_counter()
            for logits in self._decode(parts):
                if samples:
                    sampler.sample(logits[0], text)
            seconds = time.perf_counter() - started
            for slot in parts:
                slots[slot].rewind(0)
            return seconds

        size = min(_TIMED_TOKENS, slots[0].max_batch, self._context.capacity - 1)
        batch = list(islice(cycle(text), size))
        scored = batch[: slots[0].max_outputs]
        step = {slot: Part(batch[:1], 1) for slot in range(len(slots))}
        timed({0: step[0]})  # The first batch reads the weights from the disk.
        return Pace(
            prefill=timed({0: Part(batch, 0)}) / size,
            scored_prefill=timed({0: Part(scored, len(scored))}) / len(scored),
            step=min(timed(step, samples=True) for _ in range(2)),
            slots=len(slots),
        )

    def work(self, jobs: Iterator[TeacherJob], store: Store) -> Generator[None, None, None]:
        """Pause after each batch. If it is closed there, store the replies as they stand."""
        in_use = 0
        try:
            while True:
                # One more each step, so that long prompts cannot take all of a short run.
                in_use = min(in_use + 1, self._step_limit.rows)
                for slot in range(in_use):
                    while slot not in self._running and (job := next(jobs, None)):
                        yield from self._begin(slot, job)
                if not self._running:
                    return
                for slot, ended in self._step().items():
                    self._store(slot, ended, store)
                    if job := _next_turn(ended):
                        yield from self._begin(slot, job)
                yield
        except GeneratorExit:
            for slot in list(self._running):
                self._store(slot, self._running.pop(slot), store)
            raise

    def _begin(self, index: int, job: TeacherJob) -> Iterator[None]:
        """Prefill all of the prompt but its last token, which goes with the next step."""
        if (prepared := self._prepared(job)) is None:
            yield
            return
        slot, tokens, request = self._context.slots[index], list(prepared.prompt), prepared.request
        first = len(job.case.prompt if isinstance(job.case, TokenCase) else tokens)
        slot.rewind(shared_prefix(slot.tokens, tokens[: first - 1]))
        first = max(1, len(slot.tokens)) if job.scores_prompt else first
        while (start := len(slot.tokens)) < len(tokens) - 1:
            is_scored = start >= first
            limit = self._scoring_limit if is_scored else self._prefill_limit
            batch = tokens[start : min(start + limit.rows, len(tokens) - 1)]
            batch = batch if is_scored else batch[: first - start]
            self._decode({index: Part(batch, len(batch) if is_scored else 0)}, limit)
            yield
        sampler, room = request.sampler(self._vocabulary, len(tokens)), slot.capacity - len(tokens)
        reply = request.reply(self._vocabulary, min(request.max_tokens or room, room))
        self._running[index] = _Generation(job, tokens, first, sampler, reply)

    def _prepared(self, job: TeacherJob) -> PreparedRequest | None:
        if isinstance(case := job.case, TokenCase):
            most = 1 if case.reply else MOST_INVENTED_TOKENS if case.ending else case.room
            request = Request(sampling=Sampling(seed=job.number), max_tokens=most)
            return PreparedRequest([*case.prompt, *case.reply], request)
        return self.prepare(
            case, {"seed": job.number} | ({"temperature": 0} if job.held_out else {})
        )

    def _step(self) -> dict[int, _Generation]:
        generation = dict(sorted(self._running.items())[: self._step_limit.rows])
        parts = {slot: Part(each.tokens[-1:], 1) for slot, each in generation.items()}
        outputs = self._decode(parts, self._step_limit)
        for each, logits in zip(generation.values(), outputs, strict=True):
            each.tokens.append(
                each.reply.choose(logits[0], partial(each.sampler.sample, tokens=each.tokens))
            )
            each.reply.add(each.tokens[-1], None)
        return {
            slot: self._running.pop(slot) for slot, each in generation.items() if each.reply.reason
        }

    def _decode(self, parts: dict[int, Part], limit: _RowLimit | None = None) -> list[Logits]:
        started, outputs = time.perf_counter(), self._context.decode(parts)
        for (slot, part), logits in zip(parts.items(), outputs, strict=True):
            end = len(self._context.slots[slot].tokens)
            rows = self._rows[slot][end - part.rows : end]
            rows["token"] = part.tokens
            rows["states"] = packed(self._logs[slot].read(end - part.rows, end))
            if part.outputs:
                rows["ids"], rows["odds"] = _likeliest(logits)
        if limit:
            limit.observe(sum(part.rows for part in parts.values()), time.perf_counter() - started)
        return outputs

    def _store(self, slot: int, generation: _Generation, store: Store) -> None:
        if isinstance(case := generation.job.case, TokenCase) and case.ending:
            return
        rows = self._rows[slot][: len(generation.tokens) - 1]
        if len(rows) > generation.first and np.isfinite(unpacked(rows["states"])).all():
            store(generation.job, rows, generation.first)


def _likeliest(logits: Logits) -> tuple[np.ndarray, np.ndarray]:
    ids, odds = (np.zeros((len(logits), LIKELIEST), kind) for kind in (np.int32, np.float32))
    for place, row in enumerate(logits):
        near = (row >= row.max() - _NEAR_TOP).nonzero()[0]  # Sorting all would take longer.
        weights = np.exp(row[near] - row.max())
        best = np.argsort(-weights, kind="stable")[:LIKELIEST]
        ids[place, : len(best)] = near[best]
        odds[place, : len(best)] = weights[best] / weights.sum()
    return ids, odds


def _next_turn(ended: _Generation) -> TeacherJob | None:
    case = ended.job.case
    if isinstance(case, TokenCase) and case.ending:  # The last token may be its own end of turn.
        return ended.job._replace(case=TokenCase([*ended.tokens[:-1], *case.ending], (), case.room))
    if isinstance(case, TokenCase) or len(case.turns) == 1:
        return None
    reply = as_message([*ended.reply.take_pieces(), *ended.reply.take_rest()])
    case = replace(case, history=(*case.opening, reply), turns=case.turns[1:])
    return ended.job._replace(case=case)
