"""One request on its way through the loop."""

from collections.abc import Generator, Iterator, Sequence

from localspec.engine.decoder import (
    Clock,
    Decoder,
    Detokenizer,
    Logits,
    Part,
    feed,
    reproducible_batches,
    rewind_reproducibly,
    shared_prefix,
    unread_batches,
)
from localspec.engine.drafters.base import CostlyDrafter, Draft
from localspec.engine.events import Finished, Reading, Statistics, Step
from localspec.engine.reply import Reply
from localspec.engine.reproducible import ReproducibleScheduler
from localspec.engine.request import Request
from localspec.engine.rollback import MAX_OWED
from localspec.engine.sampler import Sampler
from localspec.engine.scheduler import Room, Scheduler, Share


class Run:
    """A step is `prepare`, `compose`, `verify` and `report`.

    Between steps, the target's cache holds all of `tokens` but the last. If it had to go back to
    a checkpoint it owes a few more, which ride along with the next batch.
    """

    def __init__(
        self,
        target: Decoder,
        detokenizer: Detokenizer,
        scheduler: Scheduler,
        clock: Clock,
        prompt: Sequence[int],
        request: Request,
    ) -> None:
        self.target, self.scheduler, self.clock = target, scheduler, clock
        self.tokens = list(prompt)
        self.waited = 0.0
        """Seconds that the reading of other runs took before this step."""
        self.copying: float | None = None
        """Seconds that this step spent on a checkpoint."""
        self._started, self._prediction = clock(), request.prediction
        constraint = request.grammar.begin(len(prompt)) if request.grammar else None
        self.sampler = Sampler(request.sampling, detokenizer.suppressed, request.bias, constraint)
        limit = target.capacity - len(prompt)
        if request.max_tokens is not None:
            limit = min(limit, request.max_tokens)
        self._reply = Reply(detokenizer, limit, request.stop)
        self.statistics = Statistics(prompt_tokens=len(prompt))
        self._share: Share | None = None
        self._draft, self._accepted = Draft(), list[str]()
        self._reading = self._read()

    @property
    def is_over(self) -> bool:
        return self._reply.reason is not None

    def prepare(self, share: Share | None) -> Reading | Step | None:
        """Read one batch, if a step cannot be taken yet."""
        self._share = share
        return next(self._reading)

    def room(self, share: Share | None = None) -> Room:
        target, owed = self.target, self._owed()
        if share or owed > self._most_owed():  # They get a batch of their own.
            owed = 0
        rows = min(target.capacity - len(self.tokens), target.max_outputs, target.max_batch - owed)
        rows = min(rows, share.rows) if share else rows
        return Room(self._reply.remaining, rows, target.max_branches, target.free_rows, owed, share)

    def compose(self, draft: Draft, *, alone: bool) -> Part:
        """Row i holds the logits that follow the first i guesses. The branches' rows come last."""
        target, tokens, self._draft = self.target, self.tokens, draft
        if self._owed() > (self._most_owed() if alone else 0):
            for _ in feed(target, tokens[len(target.tokens) : -1]):
                pass
        rows = [tokens[-1], *(guess.token for guess in draft.guesses)]
        rows += [tokens[-1]] * draft.padding
        batch = [*tokens[len(target.tokens) : -1], *rows]
        branches = [(len(tokens) + branch.position, branch.token) for branch in draft.branches]
        self.copying = self._mark() if len(rows) > 1 and len(batch) > target.free_rows else None
        return Part(batch, len(rows), branches)

    def verify(self, logits: Logits) -> list[int]:
        """The target's own samples, up to the first that the draft missed."""
        draft, produced, row = self._draft, list[int](), 0
        while not self.is_over:
            produced.append(self.sampler.sample(logits[row], self.tokens, produced))
            if (drafted := draft.after(row, produced[-1])) is None:
                self._reply.add(produced[-1], None)
                break
            row, drafter = drafted
            self._accepted.append(drafter)
            self._reply.add(produced[-1], drafter)
        self.tokens += produced
        if (branch := row - 1 - len(draft.guesses) - draft.padding) >= 0:
            self.target.take_branch(branch)
        self.copying = self._rewind() or self.copying
        return produced

    def report(self, plain_seconds: float | None, seconds: float = 0.0) -> Step:
        step = Step(
            pieces=self._reply.take_pieces(),
            tokens=len(self._reply.tokens) - self.statistics.tokens,
            drafted=tuple(guess.drafter for guess in self._draft.guesses),
            branches=tuple(branch.drafter for branch in self._draft.branches),
            accepted=tuple(self._accepted),
            elapsed=self.clock() - self._started,
            plain_seconds=plain_seconds,
            context_used=len(self.tokens),
            seconds=seconds,
            waited=self.waited,
        )
        self.statistics.add(step)
        self._accepted, self.waited = [], 0.0
        return step

    def finish(self) -> Finished:
        reply = self._reply
        self._reading.close()
        if self.sampler.constraint:
            self.sampler.constraint.check()
        self.statistics.seconds = self.statistics.seconds or self.clock() - self._started
        return Finished(
            reason=reply.reason or "interrupted",
            tokens=tuple(reply.tokens),
            pieces=reply.take_rest(),
            statistics=self.statistics,
            seed=self.sampler.seed,
            stop=reply.stop,
        )

    def _read(self) -> Generator[Reading | Step | None, None, None]:
        """An event before each batch that must be read, and None before each step."""
        yield from self._read_prompt()
        while True:
            yield from self._catch_up(self.scheduler.wake(self.tokens, self.room(self._share)))
            yield None

    def _read_prompt(self) -> Iterator[Reading | Step]:
        """Evaluate what the cache lacks, and sample the first token from its last row."""
        target, tokens, costs = self.target, self.tokens, self.scheduler.costs
        if isinstance(self.scheduler, ReproducibleScheduler):
            rewind_reproducibly(target, tokens)
            self.scheduler.restart(len(target.tokens))
            batches, is_reproducible = reproducible_batches(target, tokens), True
        else:
            target.rewind(shared_prefix(target.tokens, tokens[:-1]))
            batches, is_reproducible = unread_batches(target, tokens, len(tokens)), False
        cached = self.statistics.cached_tokens = len(target.tokens)

        self.scheduler.start(tokens, self.sampler, self._prediction)
        awake = self.scheduler.wake(tokens, self.room(self._share))
        for batch in batches:
            yield from self._catch_up(awake)  # A head can read only as far as the target has.
            if is_reproducible:
                target.reproducible_length = len(target.tokens)
            yield Reading(len(target.tokens) - cached, len(tokens) - cached)
            logits = target.decode(batch, int(len(target.tokens) + len(batch) == len(tokens)))
        tokens.append(self.sampler.sample(logits[0], tokens))
        self._reply.add(tokens[-1], None)
        yield self.report(costs.seconds(1, len(tokens)) if costs else None)
        yield from self._catch_up(awake)

    def _catch_up(self, drafters: Sequence[CostlyDrafter]) -> Iterator[Reading]:
        for drafter in drafters:
            for done, total in drafter.catch_up(self.tokens):
                yield Reading(done, total, drafter.name)

    def _mark(self) -> float | None:
        """The time that it took to save a checkpoint. One that was just restored serves again."""
        started = self.clock()
        self.target.mark()
        return None if self._owed() else self.clock() - started

    def _rewind(self) -> float | None:
        """The time that it took to restore a checkpoint, if it came to that."""
        started = self.clock()
        self.target.rewind(len(self.tokens) - 1)
        return self.clock() - started if self._owed() else None

    def _owed(self) -> int:
        return len(self.tokens) - 1 - len(self.target.tokens)

    def _most_owed(self) -> int:
        return min(MAX_OWED, self.target.max_batch - 1)
