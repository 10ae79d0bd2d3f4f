"""The one decoding loop. Plain decoding is a draft of length zero."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence

from localspec.engine.decoder import (
    Clock,
    Decoder,
    Detokenizer,
    feed,
    shared_prefix,
    unread_batches,
)
from localspec.engine.drafters.base import CostlyDrafter, Draft
from localspec.engine.events import Event, Finished, Reading, Statistics, Step
from localspec.engine.reply import Reply
from localspec.engine.request import Request
from localspec.engine.rollback import MAX_OWED
from localspec.engine.sampler import Sampler
from localspec.engine.scheduler import Room, Scheduler, Timing
from localspec.errors import LocalspecError, PromptTooLongError


class Engine:
    """Writes one reply at a time. The cache stays, so a prompt pays only for its new tokens."""

    def __init__(
        self,
        target: Decoder,
        detokenizer: Detokenizer,
        scheduler: Scheduler,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.target = target
        self.detokenizer = detokenizer
        self.scheduler = scheduler
        self.clock = clock

    def generate(
        self, prompt: Sequence[int], request: Request, cancelled: Callable[[], bool] = lambda: False
    ) -> Generator[Event, None, None]:
        """Events, ending with Finished. `cancelled` is asked between batches."""
        if not prompt:
            raise LocalspecError("The prompt is empty.", "Check the chat template.")
        if len(prompt) >= self.target.capacity:
            raise PromptTooLongError(len(prompt), self.target.capacity)
        run = _Run(self, prompt, request)
        for event in run.events():
            yield event
            if cancelled():
                break
        yield run.finish()


class _Run:
    """One request.

    Between steps, the target's cache holds all of `_tokens` but the last. If it had to go back to
    a checkpoint it owes a few more, which ride along with the next batch.
    """

    def __init__(self, engine: Engine, prompt: Sequence[int], request: Request) -> None:
        self._target, self._scheduler, self._clock = engine.target, engine.scheduler, engine.clock
        self._started = self._clock()
        self._tokens = list(prompt)
        self._sampler = Sampler(request.sampling, engine.detokenizer.suppressed)
        limit = self._target.capacity - len(prompt)
        if request.max_tokens is not None:
            limit = min(limit, request.max_tokens)
        self._reply = Reply(engine.detokenizer, limit, request.stop)
        self._statistics = Statistics(prompt_tokens=len(prompt))

    def events(self) -> Iterator[Event]:
        if self._reply.reason is None:
            yield from self._read_prompt()
        while self._reply.reason is None:
            yield from self._catch_up(self._scheduler.wake(self._tokens, self._room()))
            yield self._step()

    def finish(self) -> Finished:
        reply = self._reply
        self._statistics.seconds = self._statistics.seconds or self._clock() - self._started
        return Finished(
            reason=reply.reason or "interrupted",
            tokens=tuple(reply.tokens),
            pieces=reply.take_rest(),
            statistics=self._statistics,
            seed=self._sampler.seed,
        )

    def _step(self) -> Step:
        target, tokens, started = self._target, self._tokens, self._clock()
        room = self._room()
        if self._owed() > room.owed:
            for _ in feed(target, tokens[len(target.tokens) : -1]):
                pass
        draft = self._scheduler.draft(tokens, room)
        depth, guessed = len(tokens), [guess.token for guess in draft.guesses]
        # Row i holds the logits that follow the first i guesses. The branches' rows come last.
        rows = [tokens[-1], *guessed, *[tokens[-1]] * draft.padding]
        batch = [*tokens[len(target.tokens) : -1], *rows]
        branches = [(depth + branch.position, branch.token) for branch in draft.branches]
        saving = self._mark() if len(rows) > 1 and len(batch) > target.free_rows else None
        sent = self._clock()
        logits = target.decode(batch, len(rows), branches)
        target_seconds = self._clock() - sent

        produced: list[int] = []
        accepted: list[str] = []
        row, before = 0, len(self._reply.tokens)
        while self._reply.reason is None:
            produced.append(self._sampler.sample(logits[row], tokens, produced))
            if (drafted := draft.after(row, produced[-1])) is None:
                self._reply.add(produced[-1], None)
                break
            row, drafter = drafted
            accepted.append(drafter)
            self._reply.add(produced[-1], drafter)

        tokens += produced
        if row >= len(rows):
            target.take_branch(row - len(rows))
        copying = self._rewind() or saving
        size, seconds = len(batch) + len(branches), self._clock() - started
        self._scheduler.observe(produced, Timing(size, depth, target_seconds, seconds, copying))
        return self._report(draft, accepted, len(self._reply.tokens) - before)

    def _mark(self) -> float | None:
        """The time that it took to save a checkpoint. One that was just restored serves again."""
        started = self._clock()
        self._target.mark()
        return None if self._owed() else self._clock() - started

    def _rewind(self) -> float | None:
        """The time that it took to restore a checkpoint, if it came to that."""
        started = self._clock()
        self._target.rewind(len(self._tokens) - 1)
        return self._clock() - started if self._owed() else None

    def _owed(self) -> int:
        return len(self._tokens) - 1 - len(self._target.tokens)

    def _read_prompt(self) -> Iterator[Event]:
        """Evaluate what the cache lacks, and sample the first token from its last row."""
        target, tokens = self._target, self._tokens
        target.rewind(shared_prefix(target.tokens, tokens[:-1]))
        target.expect(len(tokens))
        cached = self._statistics.cached_tokens = len(target.tokens)

        self._scheduler.start(tokens, self._sampler)
        awake = self._scheduler.wake(tokens, self._room())
        for batch in unread_batches(target, tokens, len(tokens)):
            yield from self._catch_up(awake)  # A head can read only as far as the target has.
            yield Reading(len(target.tokens) - cached, len(tokens) - cached)
            logits = target.decode(batch, int(len(target.tokens) + len(batch) == len(tokens)))
        tokens.append(self._sampler.sample(logits[0], tokens))
        self._reply.add(tokens[-1], None)
        yield self._report(Draft(), (), len(self._reply.tokens))
        if self._reply.reason is None:
            yield from self._catch_up(awake)

    def _catch_up(self, drafters: Sequence[CostlyDrafter]) -> Iterator[Reading]:
        for drafter in drafters:
            for done, total in drafter.catch_up(self._tokens):
                yield Reading(done, total, drafter.name)

    def _room(self) -> Room:
        target, owed = self._target, self._owed()
        if owed > min(MAX_OWED, target.max_batch - 1):  # They get a batch of their own.
            owed = 0
        rows = min(target.capacity - len(self._tokens), target.max_outputs, target.max_batch - owed)
        return Room(self._reply.remaining, rows, target.max_branches, target.free_rows, owed)

    def _report(self, draft: Draft, accepted: Sequence[str], gained: int) -> Step:
        costs, depth = self._scheduler.costs, len(self._tokens)
        step = Step(
            pieces=self._reply.take_pieces(),
            tokens=gained,
            drafted=tuple(guess.drafter for guess in draft.guesses),
            branches=tuple(branch.drafter for branch in draft.branches),
            accepted=tuple(accepted),
            elapsed=self._clock() - self._started,
            plain_seconds=costs.seconds(1, depth) if costs else None,
            context_used=depth,
        )
        self._statistics.add(step)
        return step
