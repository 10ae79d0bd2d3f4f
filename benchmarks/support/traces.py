"""Real replies with a draft model's real logits, and stand-ins that replay them on any clock."""

from typing import NamedTuple

import numpy as np

from benchmarks.support.loading import open_llm
from benchmarks.support.workloads import GREEDY
from localspec.engine.costs.cost_model import CostModel
from localspec.engine.decoder import prefill_all
from localspec.engine.request import Request
from localspec.runtime.batches.prefill_time import PrefillTime

KEPT_LOGITS = 64
_FAR_BEHIND = -100.0


class Trace(NamedTuple):
    """Tokens are numbered afresh, so that replaying needs only a small vocabulary."""

    vocabulary_size: int
    prompt: list[int]
    reply: list[int]
    ids: np.ndarray
    """[reply, KEPT_LOGITS]: the draft's likeliest tokens, given the reply up to there."""
    logits: np.ndarray


def record(pair, draft, prompts, max_tokens):
    with open_llm(draft, "none") as drafter:
        for prompt in prompts:
            request = Request(sampling=GREEDY, max_tokens=max_tokens)
            *_, finished = pair.engine.generate(prompt, request)
            reply, context, rows = list(finished.tokens), drafter.pair.engine.target, []
            context.rewind(0)
            prefill_all(context, prompt[:-1])
            text = [prompt[-1], *reply[:-1]]
            for start in range(0, len(text), context.max_outputs):
                batch = text[start : start + context.max_outputs]
                rows.append(context.decode(batch, len(batch)).copy())
            logits = np.concatenate(rows)
            ids = np.argpartition(-logits, KEPT_LOGITS)[:, :KEPT_LOGITS]
            kept = np.take_along_axis(logits, ids, 1)
            used = np.unique([*prompt, *reply, *ids.flat])
            prompt, reply, ids = (np.searchsorted(used, each) for each in (prompt, reply, ids))
            yield Trace(len(used), prompt.tolist(), reply.tolist(), ids, kept)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Recording:
    """A decoder whose logits depend on the position alone, and whose steps follow a curve.

    After a wrong proposal a real draft would be surer or less sure than it was on the true text.
    Nothing there can be accepted, so this affects only where a doomed draft ends.
    """

    capacity, max_batch, max_outputs, max_branches = 2**20, 512, 32, 0
    max_rollback_rows, needs_checkpoints, suppressed, index = max_batch, False, (), 0

    def __init__(self, seconds_by_rows, clock, vocabulary_size, reshape, *, is_draft):
        self.vocabulary_size, self.tokens, self.trace = vocabulary_size, [], None
        self._costs, self._clock = CostModel.measured(seconds_by_rows), clock
        self._is_draft, self._reshape, self._shape = is_draft, reshape, None
        self.seconds, self.prefill_time = 0.0, PrefillTime()

    def decode(self, tokens, outputs, branches=(), meanwhile=None):
        self.tokens += tokens
        if meanwhile and self._reshape:  # Only a GPU has that cost.
            meanwhile()
        self._branches = branches
        shape = len(tokens) + len(branches), outputs + len(branches)
        seconds = self._costs.seconds(shape[0], 0) + self._reshape * (shape != self._shape)
        self._clock.now += seconds
        self._shape, self.seconds = shape, self.seconds + seconds
        ends = [*range(len(self.tokens) - outputs, len(self.tokens)), *(at for at, _ in branches)]
        logits = np.full((len(ends), self.vocabulary_size), _FAR_BEHIND, np.float32)
        trace = self.trace
        for row, end in zip(logits, ends, strict=True):
            index = min(end + 1 - len(trace.prompt), len(trace.reply) - 1)
            if self._is_draft:
                row[trace.ids[index]] = trace.logits[index]
            else:
                row[trace.reply[index]] = 0
        return logits

    def score(self, tokens):
        return self.decode(tokens, 1)[0]

    def wait(self):
        pass

    def checkpoint_step(self):
        pass

    def take_branch(self, index):
        position, token = self._branches[index]
        self.tokens[position:] = [token]

    def rewind(self, length):
        del self.tokens[length:]

    def piece(self, token):
        return b"word"

    def ends_reply(self, token):
        return False
