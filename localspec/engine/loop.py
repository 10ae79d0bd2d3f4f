"""The one decoding loop. Plain decoding is a draft of length zero, and a chat a batch of one."""

import math
import time
from collections import abc
from collections.abc import Callable, Generator
from dataclasses import replace

from localspec.engine.batch_scheduler import BatchScheduler, mean_depth
from localspec.engine.costs.cost_model import Timing
from localspec.engine.decoder import Clock, Decoder, Detokenizer
from localspec.engine.events import Event, PrefillProgress, Step
from localspec.engine.request import Request
from localspec.engine.sequence import ReplyObserver, Sequence
from localspec.engine.spec_decode.policy import DraftPolicy
from localspec.errors import LocalspecError, PromptTooLongError
from localspec.runtime.batches.image_tokens import is_text


class Engine:
    """An engine owns one slot. Its cache stays, so a prompt pays only for its new tokens."""

    def __init__(
        self,
        target: Decoder,
        detokenizer: Detokenizer,
        policy: DraftPolicy,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.target = target
        self.detokenizer = detokenizer
        self.policy = policy
        self.reproducible: DraftPolicy | None = None
        """Where rounding depends on the batch, this takes the requests that must repeat exactly."""
        self.clock = clock
        self.on_reply: ReplyObserver | None = None
        """This gets the prompt's and the reply's tokens, and the salt, as each reply ends."""

    def must_repeat(self, request: Request) -> bool:
        return self.reproducible is not None and request.sampling.is_deterministic

    def begin(self, prompt: abc.Sequence[int], request: Request) -> Sequence:
        check_prompt(prompt, self.target.capacity)
        policy = self.policy
        if self.reproducible and self.must_repeat(request):
            # Random replies must not draft for it, so lookup keeps the two kinds apart.
            request = replace(request, cache_salt=f"\0{request.cache_salt}")
            policy = self.reproducible
        return Sequence(
            self.target, self.detokenizer, policy, self.clock, prompt, request, self.on_reply
        )

    def generate(
        self,
        prompt: abc.Sequence[int],
        request: Request,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> Generator[Event, None, None]:
        """Yield events, ending with `Finished`. `cancelled` is asked between batches."""
        seq = self.begin(prompt, request)
        while not seq.is_over:
            yield from step([seq]).values()
            if cancelled():
                break
        yield seq.finish()


def check_prompt(prompt: abc.Sequence[int], capacity: int) -> None:
    if not prompt:
        raise LocalspecError("The prompt is empty.", "Check the chat template.")
    if not is_text(prompt[-1]):
        raise LocalspecError("The prompt ends with an image.", "Add some text after it.")
    if len(prompt) >= capacity:
        raise PromptTooLongError(len(prompt), capacity)


def step(
    seqs: abc.Sequence[Sequence],
    scheduler: BatchScheduler | None = None,
    prefill_seconds: float = math.inf,
) -> dict[Sequence, PrefillProgress | Step]:
    """Prefill one batch for each sequence that needs it, and decode the others in one batch.

    Several sequences need the `scheduler` of their slots. None of them may be over. Prompts take
    turns at the `prefill_seconds` of a step.
    """
    events = dict[Sequence, PrefillProgress | Step]()
    ready: list[Sequence] = []
    share = scheduler.share(seqs) if scheduler and len(seqs) > 1 else None
    left = prefill_seconds
    for seq in sorted(seqs, key=lambda seq: seq.last_prefill):
        if seq.next_rows and (left < prefill_seconds / 2 or not left):
            continue
        spent = seq.target.prefill_time.seconds
        if event := seq.prefill(share, left):
            events[seq] = event
        else:
            ready.append(seq)
        left -= seq.target.prefill_time.seconds - spent
    if stepping := sorted(ready, key=lambda seq: seq.target.index):
        steps = _decode(stepping, scheduler if len(ready) > 1 else None)
        events.update(zip(stepping, steps, strict=True))
    return events


def _decode(seqs: abc.Sequence[Sequence], scheduler: BatchScheduler | None) -> list[Step]:
    """Propose the drafts, verify them all in one batch, and let the policies learn from it."""
    first, clock, policy = seqs[0], seqs[0].clock, seqs[0].policy
    started, depth = clock(), mean_depth(seqs)
    drafts = (
        scheduler.draft(seqs, clock) if scheduler else [policy.draft(first.tokens, first.budget())]
    )
    parts = {
        seq.target.index: seq.batch_part(draft, alone=not scheduler)
        for seq, draft in zip(seqs, drafts, strict=True)
    }
    sent, part = clock(), parts[first.target.index]

    def look_ahead() -> None:
        for seq in seqs:
            seq.look_ahead()

    logits = (
        scheduler.decode(parts, look_ahead)
        if scheduler
        else [first.target.decode(*part, look_ahead)]
    )
    target_seconds = clock() - sent
    produced = [seq.verify(rows) for seq, rows in zip(seqs, logits, strict=True)]

    rows, replayed = sum(part.rows for part in parts.values()), part.rows - part.outputs
    seconds, checkpoint = clock() - started, first.checkpoint_seconds
    timing = Timing(rows, depth, target_seconds, seconds, checkpoint, len(seqs), replayed)
    costs = scheduler.costs(len(seqs), depth) if scheduler else policy.costs
    # This batch shows how busy the machine is, which would have slowed a plain step as much.
    counted = timing.counted_rows
    plain_seconds = costs.plain_beside(counted, depth, target_seconds, replayed) if costs else None
    for seq, tokens in zip(seqs, produced, strict=True):
        seq.policy.observe(tokens, timing)
    if scheduler:
        scheduler.observe(sum(map(len, produced)), timing)
    own_seconds = sent - started + target_seconds
    return [seq.report(plain_seconds, seconds, own_seconds) for seq in seqs]
