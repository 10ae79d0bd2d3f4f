"""The one decoding loop. Plain decoding is a draft of length zero, and a chat is a crowd of one."""

import time
from collections.abc import Callable, Generator, Sequence

from localspec.engine.crowd import Crowd
from localspec.engine.decoder import Clock, Decoder, Detokenizer
from localspec.engine.events import Event, Reading, Step
from localspec.engine.request import Request
from localspec.engine.run import Run
from localspec.engine.scheduler import Scheduler, Timing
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
        self.reproducible: Scheduler | None = None
        """Where rounding depends on the batch, this takes the requests that must repeat exactly."""
        self.clock = clock

    def begin(self, prompt: Sequence[int], request: Request) -> Run:
        """For `turn`, until it is over or no longer wanted."""
        check_prompt(prompt, self.target.capacity)
        scheduler = self.scheduler
        if self.reproducible and request.sampling.is_deterministic:
            scheduler = self.reproducible
        return Run(self.target, self.detokenizer, scheduler, self.clock, prompt, request)

    def generate(
        self, prompt: Sequence[int], request: Request, cancelled: Callable[[], bool] = lambda: False
    ) -> Generator[Event, None, None]:
        """Events, ending with Finished. `cancelled` is asked between batches."""
        run = self.begin(prompt, request)
        while not run.is_over:
            yield from turn([run]).values()
            if cancelled():
                break
        yield run.finish()


def check_prompt(prompt: Sequence[int], capacity: int) -> None:
    if not prompt:
        raise LocalspecError("The prompt is empty.", "Check the chat template.")
    if len(prompt) >= capacity:
        raise PromptTooLongError(len(prompt), capacity)


def turn(runs: Sequence[Run], crowd: Crowd | None = None) -> dict[Run, Reading | Step]:
    """Each run that is still reading reads a batch. The others take one step, in one target call.

    Several runs need the `crowd` of their slots. None of them is over.
    """
    events, ready, clock = dict[Run, Reading | Step](), dict[Run, float](), runs[0].clock
    share = crowd.share(runs) if crowd and len(runs) > 1 else None
    began = clock()
    for run in runs:
        started = clock()
        if event := run.prepare(share):
            events[run] = event
        else:
            ready[run] = clock() - started
    for run, own_seconds in ready.items() if share else ():
        run.waited = clock() - began - own_seconds
    if stepping := sorted(ready, key=lambda run: run.target.index):
        events.update(
            zip(stepping, _step(stepping, crowd if len(ready) > 1 else None), strict=True)
        )
    return events


def _step(runs: Sequence[Run], crowd: Crowd | None) -> list[Step]:
    first, clock = runs[0], runs[0].clock
    started, depth = clock(), sum(len(run.tokens) for run in runs) // len(runs)
    drafts = crowd.draft(runs) if crowd else [first.scheduler.draft(first.tokens, first.room())]
    parts = {
        run.target.index: run.compose(draft, alone=not crowd)
        for run, draft in zip(runs, drafts, strict=True)
    }
    sent = clock()
    logits = crowd.decode(parts) if crowd else [first.target.decode(*parts[first.target.index])]
    target_seconds = clock() - sent
    produced = [run.verify(rows) for run, rows in zip(runs, logits, strict=True)]

    rows = sum(part.rows for part in parts.values())
    timing = Timing(rows, depth, target_seconds, clock() - started, first.copying, len(runs))
    for run, tokens in zip(runs, produced, strict=True):
        run.scheduler.observe(tokens, timing)
    if crowd:
        crowd.observe(sum(map(len, produced)), timing)
    costs = crowd.costs(len(runs), depth) if crowd else first.scheduler.costs
    plain_seconds = costs.seconds(1, depth) if costs else None
    return [run.report(plain_seconds, timing.step_seconds) for run in runs]
